"""The table of generation protocols. A new one is a module and a row here."""

from gateway.protocols.base import Protocol
from gateway.protocols.openai import chat, completions, errors

PROTOCOLS = {
    "chat": Protocol(
        path="/v1/chat/completions",
        input_param="messages",
        read=chat.read,
        stream_writer=chat.ChatStream,
        whole_body=chat.whole_body,
        error_body=errors.error_body,
        failure_event=errors.failure_event,
    ),
    "completions": Protocol(
        path="/v1/completions",
        input_param="prompt",
        read=completions.read,
        stream_writer=completions.CompletionStream,
        whole_body=completions.whole_body,
        error_body=errors.error_body,
        failure_event=errors.failure_event,
    ),
}
