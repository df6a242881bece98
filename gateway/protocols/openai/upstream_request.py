"""A Chat request."""

from gateway.conversation import Conversation, Dialogue, Json, Message, Piece
from gateway.preprocess.history import with_images_after_results
from gateway.protocols.common.fields import ANY_OBJECT
from gateway.protocols.common.images import url_of
from gateway.protocols.upstream.request import (
    Target,
    effort_of,
    json_schema_of,
    offered_tools,
    only_tool,
    output_limit,
    own_variables,
    present,
    sampling_fields,
    schema_of,
    structured_outputs,
)
from gateway.sse.payloads import object_at, objects_at

# Their reasoning models refuse `max_tokens`, which is the only limit that many others read.
_OPENAI_HOSTS = (".openai.com", ".azure.com")


def limit_name(target: Target) -> str:
    return "max_completion_tokens" if target.host.endswith(_OPENAI_HOSTS) else "max_tokens"


def write(conversation: Conversation, dialogue: Dialogue, target: Target) -> Json:
    delivery, constraint = conversation.delivery, conversation.constraint
    schema = json_schema_of(constraint)
    strictness = {"strict": True} if conversation.is_strict else {}
    format = {"type": "json_schema", "json_schema": {"name": "response", "schema": schema} | strictness}
    body = {
        "model": target.model,
        "messages": [_message(message, target) for message in with_images_after_results(dialogue.messages)],
        "stream": delivery.stream,
        "stream_options": {"include_usage": True} if delivery.stream else None,
        limit_name(target): output_limit(conversation, target),
        "n": conversation.n if conversation.n > 1 else None,
        "stop": delivery.stop,
        "reasoning_effort": effort_of(dialogue, target),
        "response_format": {"type": "json_object"} if constraint == ANY_OBJECT else None if schema is None else format,
        "structured_outputs": structured_outputs(constraint),
        "chat_template_kwargs": own_variables(dialogue),
        "cache_salt": conversation.cache_salt,
    }
    if dialogue.ending == "continue":
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    elif dialogue.ending == "none":
        body["add_generation_prompt"] = False
    return present(body | sampling_fields(conversation.sampling, target) | _tools(dialogue))


def _message(message: Message, target: Target) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.valid_arguments}}
        for call in message.tool_calls
    ]
    reasoning = target.signer.reasoning_of("chat", message)
    optional = {
        "reasoning_content": reasoning,
        "reasoning": reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    role = "system" if message.role == "developer" else message.role
    content = [_part(piece) for piece in message.mixed] or message.text or (None if calls else "")
    return with_signed_fields({"role": role, "content": content} | present(optional), message.signatures, target)


def with_signed_fields(message: Json, signatures: str, target: Target) -> Json:
    """OpenRouter's `reasoning_details` and Gemini's `extra_content`, as that upstream sent them."""
    for block in target.signer.unpack("chat", signatures):
        if details := objects_at(block, "reasoning_details"):
            known = objects_at(message, "reasoning_details")
            message = message | {"reasoning_details": known + [each for each in details if each not in known]}
        message = message | present({"extra_content": object_at(block, "extra_content")})
        if (extras := object_at(block, "calls")) and (calls := objects_at(message, "tool_calls")):
            signed = [call | present({"extra_content": extras.get(str(place))}) for place, call in enumerate(calls)]
            message = message | {"tool_calls": signed}
    return message


def _part(piece: Piece) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    if piece.is_pdf:
        return {"type": "file", "file": {"filename": piece.file_name or "file.pdf", "file_data": url_of(piece)}}
    detail = piece.detail if piece.detail in ("auto", "low", "high") else None
    return {"type": "image_url", "image_url": present({"url": url_of(piece), "detail": detail})}


def _tools(dialogue: Dialogue) -> Json:
    if not dialogue.tools:
        return {}
    functions = [
        {
            "name": tool.full_name,
            "description": tool.description,
            "parameters": schema_of(tool),
            "strict": tool.strict or None,
        }
        for tool in offered_tools(dialogue)
    ]
    choice, name = dialogue.tool_choice, only_tool(dialogue)
    return {
        "tools": [{"type": "function", "function": present(function)} for function in functions],
        "tool_choice": {"type": "function", "function": {"name": name}} if name else choice.mode,
        "parallel_tool_calls": None if choice.parallel else False,
    }
