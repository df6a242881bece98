"""A conversation, changed ahead of its translation to what an upstream can take."""

from collections.abc import Collection

from msgspec.structs import replace

from gateway.conversation import Dialogue, Image, Piece
from gateway.errors import invalid
from gateway.protocols.common.notes import note_for
from gateway.protocols.common.old_images import with_images
from gateway.protocols.upstream.draft import Changes
from gateway.protocols.upstream.request import plain_name


def without_media(dialogue: Dialogue, lacks: Collection[str], changes: Changes) -> Dialogue:
    """As for a local model, they become notes. Only an image that the user has just sent is refused."""

    def readable(image: Image) -> Piece:
        if (kind := "pdf" if image.is_pdf else "image") not in lacks:
            return image
        if not (image.is_pdf or image.is_old):
            raise invalid(image.param, "this model accepts only text")
        changes.dropped.add(kind)
        return note_for(image)

    return with_images(dialogue, readable) if lacks else dialogue


def with_plain_tool_names(dialogue: Dialogue) -> Dialogue:
    """Agents name an MCP server's tools with dots, or at greater length than providers allow."""
    choice = dialogue.tool_choice
    messages = [
        replace(each, tool_calls=tuple(replace(call, name=plain_name(call.name)) for call in each.tool_calls))
        for each in dialogue.messages
    ]
    return replace(
        dialogue,
        messages=messages,
        tools=[replace(tool, name=plain_name(tool.full_name), namespace=None) for tool in dialogue.tools],
        tool_choice=replace(choice, among=choice.among and [*map(plain_name, choice.among)]),
    )
