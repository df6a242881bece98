"""This module writes a conversation and its reply in Chat's form, from which raygate reads the same prompt again.

It leaves out signatures and hosted tools. The first are one provider's, and the second may hold credentials.
"""

import orjson
from msgspec.structs import asdict

from gateway.conversation import (
    FREE_TEXT_KEY,
    Conversation,
    Dialogue,
    Infill,
    Json,
    Message,
    Piece,
    Sampling,
    Tool,
    qualified,
)
from gateway.protocols.common.fields import ANY_OBJECT, template_variables
from gateway.protocols.common.images import url_of
from gateway.protocols.common.parts import Part, WholeChoice
from gateway.protocols.upstream.request import json_schema_of, only_tool, present, structured_outputs

# These say what a reply shows, and do not change it.
_SHOWING = ("logprobs", "prompt_logprobs", "logprob_token_ids")
_UNSET = asdict(Sampling())


def request_of(conversation: Conversation, prompt_texts: list[str]) -> Json:
    """Return a body for Chat, or for Completions if the input is no dialogue. Only code with a gap needs the texts."""
    source = conversation.input
    if isinstance(source, Dialogue):
        body = _dialogue_fields(source)
    elif isinstance(source, Infill):
        body = {"prompt": prompt_texts or source.prefixes}
    else:
        body = {"prompt": source.prompts}

    for name, value in asdict(conversation.sampling).items():
        if value != _UNSET[name] and name not in _SHOWING:
            body[name] = value
    if "logit_bias" in body:
        body["logit_bias"] = {str(token): bias for token, bias in body["logit_bias"].items()}
    return body | present({"stop": conversation.delivery.stop}) | _constraint_fields(conversation)


def assistant_message(choice: WholeChoice) -> Json:
    calls = [_call_of(part) for part in choice.parts if part.call]
    text = choice.joined("text")
    message = {"role": "assistant", "content": None if calls and not text else text}
    return message | present({"reasoning_content": choice.joined("reasoning") or None, "tool_calls": calls})


def _call_of(part: Part) -> Json:
    assert part.call, "only a call's part is given"
    arguments = part.text
    if part.call.kind == "free_text":  # as the model sees such a tool
        arguments = orjson.dumps({FREE_TEXT_KEY: part.text}).decode()
    return _call(part.call.id, qualified(part.call.name, part.call.namespace), arguments)


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _dialogue_fields(dialogue: Dialogue) -> Json:
    effort = dialogue.template_kwargs.get("reasoning_effort")
    if not isinstance(effort, str):
        effort = None
    implied = template_variables({}, None, effort)
    variables = {name: value for name, value in dialogue.template_kwargs.items() if implied.get(name) != value}
    fields = {
        "messages": [_message(message) for message in dialogue.messages],
        "reasoning_effort": effort,
        "chat_template_kwargs": variables,
        "thinking_token_budget": dialogue.thinking_budget,
        "documents": dialogue.documents,
        "add_special_tokens": dialogue.add_special_tokens or None,
        "continue_final_message": dialogue.ending == "continue" or None,
    }
    if dialogue.ending != "new_turn":
        fields["add_generation_prompt"] = False
    return present(fields) | _tool_fields(dialogue)


def _message(message: Message) -> Json:
    content: list[Json] | str | None = message.text
    if message.mixed:
        content = [_part(piece) for piece in message.mixed]
    elif message.tool_calls and not message.text:
        content = None
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_calls": [_call(call.id, call.name, call.arguments) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.custom_role or message.role, "content": content} | present(optional)


def _part(piece: Piece) -> Json:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    if piece.is_pdf:
        return {"type": "file", "file": {"filename": piece.file_name or "file.pdf", "file_data": url_of(piece)}}
    return {"type": "image_url", "image_url": {"url": url_of(piece)}}


def _tool_fields(dialogue: Dialogue) -> Json:
    if not dialogue.tools:
        return {}
    choice = dialogue.tool_choice
    fields: Json = {"tools": [_tool(tool) for tool in dialogue.tools]}
    forced = only_tool(dialogue)
    if forced and not choice.parallel:
        fields["tool_choice"] = _named(forced)
    elif choice.among is not None and choice.mode != "none":
        allowed = {"mode": choice.mode, "tools": [_named(name) for name in choice.among]}
        fields["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
    elif choice.mode != "auto":
        fields["tool_choice"] = choice.mode
    if not choice.parallel:
        fields["parallel_tool_calls"] = False
    return fields


def _named(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _tool(tool: Tool) -> Json:
    function: Json = {"name": tool.full_name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    if tool.strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def _constraint_fields(conversation: Conversation) -> Json:
    constraint = conversation.constraint
    if constraint == ANY_OBJECT:
        return {"response_format": {"type": "json_object"}}
    if conversation.schema is None:
        return present({"structured_outputs": structured_outputs(constraint)})
    schema = {"name": "response", "schema": json_schema_of(constraint), "strict": conversation.is_strict}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}
