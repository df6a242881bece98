"""These prepare a client's conversation for another protocol, and note all that it loses on the way."""

from collections.abc import Collection

from msgspec.structs import replace

from gateway.conversation import Conversation, Dialogue, Image, Json, Message, Piece
from gateway.errors import GatewayError
from gateway.protocols import read_conversation
from gateway.protocols.common.notes import note_for
from gateway.protocols.common.old_images import with_images
from gateway.protocols.common.protocol import Operation
from gateway.protocols.upstream.draft import Changes
from gateway.protocols.upstream.media import cannot_read
from gateway.protocols.upstream.plan import RelayPlan
from gateway.protocols.upstream.request import plain_name, refuse_local_options
from gateway.relay.formats import relay_format


def read_for(plan: RelayPlan, operation: Operation, fields: Json) -> tuple[Conversation, Dialogue]:
    """Read a request that must be translated. Raise a 400 unless both sides' operations take a conversation."""
    client_has_conversation = operation.relay and operation.relay.write_request
    if client_has_conversation and relay_format(plan.operation).write_request:
        conversation = read_conversation(operation, fields, keeps_pdfs=True)
        if isinstance(conversation.input, Dialogue):
            refuse_local_options(conversation, conversation.input)
            return conversation, conversation.input
    message = f"The model '{plan.reply.model}' is relayed to an upstream that does not have this route."
    raise GatewayError(message, 400, "unsupported_route", "model")


def left_behind(conversation: Conversation, dialogue: Dialogue) -> set[str]:
    """Return what reading left out, and what only a local model obeys."""
    asked = {
        "truncation": dialogue.drops_old_turns,
        "skip_special_tokens": not conversation.delivery.skip_special_tokens,
        "messages.*.name": any(message.name and message.role != "tool" for message in dialogue.messages),
        "messages.*.role": any(message.custom_role for message in dialogue.messages),
    }
    question = conversation.cache_question
    if question:
        asked[question.param] = question.earlier_reply is not None
    return {name for name, is_asked in asked.items() if is_asked} | conversation.dropped


def planned(plan: RelayPlan, conversation: Conversation, dialogue: Dialogue) -> RelayPlan:
    """Add to the plan what its reply needs for the translation back."""
    delivery = replace(conversation.delivery, running_usage=False)
    # If the upstream cannot be told to make only one call, the gateway keeps only the first.
    wants_one_call = not dialogue.tool_choice.parallel
    must_limit_calls = wants_one_call and not relay_format(plan.operation).can_limit_calls

    used_call_ids = []
    for message in dialogue.messages:
        used_call_ids += [call.id for call in message.tool_calls]

    return replace(
        plan,
        reply=replace(plan.reply, delivery=delivery, n=conversation.n),
        translates=True,
        tools=[replace(tool, description=None, parameters=None, text_grammar=None) for tool in dialogue.tools],
        used_call_ids=used_call_ids,
        makes_one_call=must_limit_calls or delivery.as_function_call,
        wants_no_output=conversation.sampling.max_tokens == 0,
    )


def with_readable_media(
    dialogue: Dialogue, lacks: Collection[str], refused: Collection[str], changes: Changes
) -> Dialogue:
    """Put a note in place of media that the upstream `lacks`, or refuse it if the user has just sent it.

    Of the kinds that the upstream has just `refused`, a new one stays, so that the client hears the upstream's reason.
    """
    if not lacks and not refused:
        return dialogue

    def readable(image: Image) -> Piece:
        kind = "pdf" if image.is_pdf else "image"
        if kind in lacks and not image.is_old:
            raise cannot_read(kind, image.param)
        if kind in lacks or (kind in refused and image.is_old):
            changes.dropped.update([kind, image.param])
            return note_for(image)
        return image

    return with_images(dialogue, readable)


def with_plain_tool_names(dialogue: Dialogue) -> Dialogue:
    """Rename the tools that providers would refuse. Agents give an MCP server's tools dots, or very long names."""
    choice = dialogue.tool_choice
    if choice.among:
        choice = replace(choice, among=[plain_name(name) for name in choice.among])
    return replace(
        dialogue,
        messages=[_with_plain_calls(message) for message in dialogue.messages],
        tools=[replace(tool, name=plain_name(tool.full_name), namespace=None) for tool in dialogue.tools],
        tool_choice=choice,
    )


def _with_plain_calls(message: Message) -> Message:
    calls = tuple(replace(call, name=plain_name(call.name)) for call in message.tool_calls)
    return replace(message, tool_calls=calls)
