"""The table of generation protocols. A new one is a module and a row here."""

from gateway.protocols.anthropic import reply as anthropic_reply
from gateway.protocols.anthropic import request as anthropic_request
from gateway.protocols.common.protocol import Protocol
from gateway.protocols.gemini import reply as gemini_reply
from gateway.protocols.gemini import request as gemini_request
from gateway.protocols.llama_cpp import infill
from gateway.protocols.openai import chat, completions, errors
from gateway.protocols.responses import body as responses_body
from gateway.protocols.responses import request as responses_request
from gateway.protocols.responses import stream as responses_stream

PROTOCOLS = {
    "chat": Protocol(
        routes={"/v1/chat/completions": {}},
        input_param="messages",
        read=chat.read,
        stream_writer=chat.ChatStream,
        whole_body=chat.whole_body,
        error_body=errors.error_body,
        failure_event=errors.failure_event,
    ),
    "completions": Protocol(
        routes={"/v1/completions": {}},
        input_param="prompt",
        read=completions.read,
        stream_writer=completions.CompletionStream,
        whole_body=completions.whole_body,
        error_body=errors.error_body,
        failure_event=errors.failure_event,
    ),
    "responses": Protocol(
        routes={"/v1/responses": {}},
        input_param="input",
        read=responses_request.read,
        stream_writer=responses_stream.ResponseStream,
        whole_body=responses_body.whole_body,
        error_body=errors.error_body,
        failure_event=responses_stream.failure_event,
        opened_by=responses_stream.opened_by,
        count_paths=("/v1/responses/input_tokens",),
        count_body=lambda count: {"object": "response.input_tokens", "input_tokens": count},
    ),
    "anthropic": Protocol(
        routes={"/v1/messages": {}},
        input_param="messages",
        read=anthropic_request.read,
        stream_writer=anthropic_reply.MessageStream,
        whole_body=anthropic_reply.whole_body,
        error_body=anthropic_reply.error_body,
        failure_event=anthropic_reply.failure_event,
        count_paths=("/v1/messages/count_tokens",),
    ),
    "gemini": Protocol(
        routes={f"{model}:generateContent": {"stream": False} for model in gemini_request.MODEL_PATHS}
        | {f"{model}:streamGenerateContent": {"stream": True, "alt": "json"} for model in gemini_request.MODEL_PATHS},
        input_param="contents",
        read=gemini_request.read,
        stream_writer=gemini_reply.ContentStream,
        whole_body=gemini_reply.whole_body,
        error_body=gemini_reply.error_body,
        failure_event=gemini_reply.failure_event,
        count_paths=tuple(f"{model}:countTokens" for model in gemini_request.MODEL_PATHS),
        count_body=lambda count: {"totalTokens": count},
        failure_pause_s=0.25,
    ),
    "infill": Protocol(
        routes={"/infill": {}},
        input_param="input_prefix",
        read=infill.read,
        stream_writer=infill.InfillWriter,
        whole_body=None,
        error_body=errors.error_body,
        failure_event=infill.failure_event,
    ),
}
