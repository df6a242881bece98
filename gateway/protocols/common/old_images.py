"""An image that cannot be shown is refused only if the user has just sent it. Any other becomes a note."""

from collections.abc import Callable

from msgspec.structs import replace

from gateway.conversation import INSTRUCTING_ROLES, Dialogue, Image, Message, Piece
from gateway.errors import invalid
from gateway.protocols.common.notes import note, note_for

NOTE = note("an image")


def with_images(dialogue: Dialogue, change: Callable[[Image], Piece]) -> Dialogue:
    def changed(message: Message) -> Message:
        whole = Message.of("user", [change(each) if isinstance(each, Image) else each for each in message.mixed])
        return replace(message, text=whole.text, mixed=whole.mixed)

    if not any(message.mixed for message in dialogue.messages):
        return dialogue
    return replace(dialogue, messages=[changed(each) if each.mixed else each for each in dialogue.messages])


def with_ages(dialogue: Dialogue, keeps_pdfs: bool = False) -> Dialogue:
    """Marks the images of the history. Some clients send a tool's image as the user's, just after its result."""
    *earlier, last = [each for each in dialogue.messages if each.role not in INSTRUCTING_ROLES] or dialogue.messages
    is_users = last.role == "user" and not (earlier and earlier[-1].role == "tool")
    new = {image.param for image in last.images if is_users}

    def aged(image: Image) -> Piece:
        if image.is_pdf:
            return image if keeps_pdfs and not image.problem else note_for(image)
        if image.problem and image.param in new:
            raise invalid(image.param, image.problem)
        return NOTE if image.problem else replace(image, is_old=image.param not in new)

    return with_images(dialogue, aged)


def with_at_most(dialogue: Dialogue, count: int) -> Dialogue:
    """The latest images stay."""
    images = [image for message in dialogue.messages for image in message.images]
    surplus = {image.param for image in images[: max(len(images) - count, 0)] if image.is_old}
    return with_images(dialogue, lambda image: NOTE if image.param in surplus else image) if surplus else dialogue
