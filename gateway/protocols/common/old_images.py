"""An image or a file that cannot be shown is refused only if the user has just sent it. Any other becomes a note."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from gateway.conversation import INSTRUCTING_ROLES, Dialogue, Image, Input, Message, Piece
from gateway.errors import invalid
from gateway.protocols.common.dropped import refuse
from gateway.protocols.common.newest import Said, newest_places
from gateway.protocols.common.notes import note, noted

NOTE = note("an image")


def _has_images(dialogue: Dialogue) -> bool:
    return any(message.mixed for message in dialogue.messages)


def with_images(dialogue: Dialogue, change: Callable[[Image], Piece]) -> Dialogue:
    """Return the dialogue with each image replaced by what `change` makes of it."""
    if not _has_images(dialogue):
        return dialogue
    return replace(dialogue, messages=[_with_changed_images(message, change) for message in dialogue.messages])


def _with_changed_images(message: Message, change: Callable[[Image], Piece]) -> Message:
    if not message.mixed:
        return message
    pieces = [change(piece) if isinstance(piece, Image) else piece for piece in message.mixed]
    whole = Message.of("user", pieces)
    return replace(message, text=whole.text, mixed=whole.mixed)


def with_ages(dialogue: Dialogue, keeps_pdfs: bool = False) -> Dialogue:
    """Mark the images of the history as old, and refuse or replace each part that cannot be shown."""
    if not _has_images(dialogue):
        return dialogue
    new = _new_images(dialogue)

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


def _new_images(dialogue: Dialogue) -> set[str]:
    """Return the places of the images that the user has just sent."""
    turns = [message for message in dialogue.messages if message.role not in INSTRUCTING_ROLES]
    if dialogue.ending == "continue":
        turns = turns[:-1]
    said = [Said(message.role, _has_own_text(message)) for message in turns]
    return {image.param for place in newest_places(said) for image in turns[place].images}


def _has_own_text(message: Message) -> bool:
    """Return whether a message has any text besides the headings of its files."""
    if not message.mixed:
        return bool(message.text.strip())
    text = ""  # since the last image
    for piece in message.mixed:
        if isinstance(piece, str):
            text = piece.strip()
        elif text and text != piece.heading.strip():
            return True
        else:
            text = ""
    return bool(text)


def images_in(source: Input) -> list[Image]:
    if not isinstance(source, Dialogue):
        return []
    return [image for message in source.messages if message.mixed for image in message.images]


def details_in(images: Iterable[Image]) -> set[str]:
    """Return the place of each `detail` that asks for more than the default."""
    return {f"{image.param}.detail" for image in images if image.detail not in (None, "auto")}


def not_shown(source: Input, shown: Iterable[Image]) -> set[str]:
    """Return the places of the images that a local model does not get, and of each `detail`, which none obeys."""
    images = images_in(source)
    missing = {image.param for image in images} - {image.param for image in shown}
    return missing | details_in(images)


def with_at_most(dialogue: Dialogue, count: int) -> Dialogue:
    """Replace the earliest images of the history by notes, so that only `count` images stay."""
    images = images_in(dialogue)
    earliest = images[: max(len(images) - count, 0)]
    surplus = {image.param for image in earliest if image.is_old}
    if not surplus:
        return dialogue
    return with_images(dialogue, lambda image: NOTE if image.param in surplus else image)
