"""An image or a file that cannot be shown is refused only if the user has just sent it. Any other becomes a note."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gateway.conversation import INSTRUCTING_ROLES, Dialogue, Image, Input, Message, Piece
from gateway.errors import invalid
from gateway.protocols.common.dropped import refuse
from gateway.protocols.common.newest import Said, newest_places
from gateway.protocols.common.notes import note, noted

NOTE = note("an image")


def with_images(dialogue: Dialogue, change: Callable[[Image], Piece]) -> Dialogue:
    def changed(message: Message) -> Message:
        whole = Message.of("user", [change(each) if isinstance(each, Image) else each for each in message.mixed])
        return replace(message, text=whole.text, mixed=whole.mixed)

    if not any(message.mixed for message in dialogue.messages):
        return dialogue
    return replace(dialogue, messages=[changed(each) if each.mixed else each for each in dialogue.messages])


def with_ages(dialogue: Dialogue, keeps_pdfs: bool = False) -> Dialogue:
    """Marks the images of the history."""
    turns = [message for message in dialogue.messages if message.role not in INSTRUCTING_ROLES]
    if dialogue.ending == "continue":
        turns = turns[:-1]
    newest = newest_places([Said(message.role, bool(message.text.strip())) for message in turns])
    new = {image.param for place in newest for image in turns[place].images}

    def aged(image: Image) -> Piece:
        problem = image.problem
        if image.is_pdf and not keeps_pdfs:
            problem = "the model cannot read a PDF. Send its text, or its pages as images"
        if not problem:
            return replace(image, is_old=image.param not in new)
        if image.param in new:
            refuse(invalid(image.param, problem))
        return noted(image)

    return with_images(dialogue, aged)


def images_in(source: Input) -> list[Image]:
    if not isinstance(source, Dialogue):
        return []
    return [image for message in source.messages for image in message.images]


def not_shown(source: Input, shown: Iterable[Image]) -> set[str]:
    """Returns the places of the images that a local model does not get, and of each `detail`, which none obeys."""
    images = images_in(source)
    missing = {image.param for image in images} - {image.param for image in shown}
    details = {f"{image.param}.detail" for image in images if image.detail not in (None, "auto")}
    return missing | details


def with_at_most(dialogue: Dialogue, count: int) -> Dialogue:
    """The latest images stay."""
    images = images_in(dialogue)
    surplus = {image.param for image in images[: max(len(images) - count, 0)] if image.is_old}
    return with_images(dialogue, lambda image: NOTE if image.param in surplus else image) if surplus else dialogue
