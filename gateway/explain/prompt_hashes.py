"""A prompt's hashes let a conversation's next turn be compared with it, when its text is long gone."""

from array import array
from hashlib import blake2b
from zlib import crc32

from msgspec import Struct, msgpack

from gateway.conversation import INSTRUCTING_ROLES, Dialogue, Message

_SMALLEST_STEP_BYTES = 256
_MOST_STEPS = 256
_TURNS_LOOKED_BACK = 3

_encode = msgpack.Encoder(enc_hook=repr).encode


class PromptHashes(Struct, array_like=True, gc=False):
    """This is stored by position, so add fields only at the end, and with a default."""

    model: str
    system: int
    tools: int
    effort: int
    instructions: int  # how many messages the system prompt has
    messages: bytes  # four for each message after those
    roles: str  # the first letter of each of their roles
    text_bytes: int
    step_bytes: int
    steps: bytes  # four for each whole step of the rendered text, which hash it from its start

    @property
    def message_hashes(self) -> "array[int]":
        return array("I", self.messages)


def hashes_of(dialogue: Dialogue, text: str, model: str) -> PromptHashes:
    """`text` is the rendered prompt."""
    instructions = 0
    for message in dialogue.messages:
        if message.role not in INSTRUCTING_ROLES:
            break
        instructions += 1
    later = dialogue.messages[instructions:]
    variables = dialogue.template_kwargs

    data = memoryview(text.encode())
    step_bytes = _SMALLEST_STEP_BYTES
    while len(data) > step_bytes * _MOST_STEPS:
        step_bytes *= 2
    steps = array("I")
    so_far = 0
    for end in range(step_bytes, len(data) + 1, step_bytes):
        so_far = crc32(data[end - step_bytes : end], so_far)
        steps.append(so_far)

    return PromptHashes(
        model=model,
        system=crc32(_encode([message.text for message in dialogue.messages[:instructions]])),
        tools=crc32(_encode(dialogue.tools)),
        effort=crc32(repr((variables.get("reasoning_effort"), variables.get("enable_thinking"))).encode()),
        instructions=instructions,
        messages=array("I", map(_hash_of, later)).tobytes(),
        roles="".join(message.role[0] for message in later),
        text_bytes=len(data),
        step_bytes=step_bytes,
        steps=steps.tobytes(),
    )


def _hash_of(message: Message) -> int:
    parts = (message.role, message.text, message.name, message.reasoning, message.tool_calls, message.tool_call_id)
    digest = crc32(_encode(parts))
    if message.mixed:
        for image in message.images:
            digest = crc32(image.data, digest)
    return digest


def common_bytes(earlier: PromptHashes, later: PromptHashes) -> tuple[int, bool]:
    """Return how many bytes the two texts are known to begin with alike, and whether they are known to part."""
    step_bytes = max(earlier.step_bytes, later.step_bytes)
    common = 0
    for own, other in zip(_steps_of(earlier, step_bytes), _steps_of(later, step_bytes), strict=False):
        if own != other:
            return common, True
        common += step_bytes
    return common, False


def _steps_of(hashes: PromptHashes, step_bytes: int) -> "array[int]":
    stride = step_bytes // hashes.step_bytes
    return array("I", hashes.steps)[stride - 1 :: stride]


def anchors_of(hashes: PromptHashes, salt: str | None) -> list[str]:
    """Return the id under which this turn is kept, and then those under which its earlier turns may be.

    A turn goes by its last reply and the message before that. So it is found though the system prompt, the tools or any
    other message has changed since. Only requests that share a cache have the same `salt`.
    """
    marks: list[bytes] = []
    position = len(hashes.roles)
    while len(marks) <= _TURNS_LOOKED_BACK and (position := hashes.roles.rfind("a", 1, position)) > 0:
        marks.append(hashes.messages[4 * position - 4 : 4 * position + 4])
    if len(marks) <= _TURNS_LOOKED_BACK:
        marks.append(hashes.messages[:4])
    return [_id_of(salt, hashes.model, mark.hex()) for mark in marks]


def id_of_reply(reply_id: str, salt: str | None) -> str:
    """Return the id under which a turn is kept for a client that may name it."""
    return _id_of(salt, reply_id)


def _id_of(*parts: str | None) -> str:
    return blake2b(repr(parts).encode(), digest_size=12).hexdigest()
