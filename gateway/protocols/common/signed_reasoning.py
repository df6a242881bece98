"""Some upstreams want their signed reasoning back, and refuse that of any other.

A packed signature carries it through a client of another protocol, and names its maker. Signatures that a client has
joined into one string can still be told apart. Within one protocol, a mark ahead of the signature names the maker.
"""

import base64
import json
import re
from typing import Any

from msgspec import Struct

from gateway.conversation import Json, Message

_PACKED = re.compile(r"raygate\.([a-z]+)\.([A-Za-z0-9_=-]+);")
_MAKER = "raygate_maker"
FOREIGN = "raygate.foreign.e30=;"
TEXT = "text"  # in place of a protocol, for reasoning that came with no signature
# With an id of 8 digits, it is whole groups of base64 in either alphabet. Google's SDK decodes a signature.
_MARK = "raygate0"
# What Gemini takes on a call that it did not make, in place of its signature.
UNSIGNED = "skip_thought_signature_validator"


def signatures_in(signature: Any) -> str:
    """Return the packed signatures in a field. A signature that is not ours is dropped."""
    if not isinstance(signature, str):
        return ""
    return "".join(found[0] for found in _PACKED.finditer(signature))


def signatures_of(reasoning: str | None, *given: Any) -> str:
    """Return a message's signatures. An upstream's own is not kept, but the fact that the reasoning has a maker is."""
    packed = "".join(map(signatures_in, given))
    if not packed and reasoning and any(given):
        return FOREIGN
    return packed


def blocks_in(signatures: str) -> list[Json]:
    """Return what every packed signature holds, whoever has made it."""
    blocks = [_block_in(packed) or {} for _, packed in _PACKED.findall(signatures)]
    return [{name: value for name, value in block.items() if name != _MAKER} for block in blocks]


def _block_in(packed: str) -> Json | None:
    try:
        block = json.loads(base64.urlsafe_b64decode(packed))
    except (ValueError, RecursionError):
        return None
    if isinstance(block, dict):
        return block
    return None


class Signer(Struct, frozen=True):
    """A signer stands for an upstream as the maker of reasoning."""

    id: str = ""
    marks: bool = False  # the config has another maker of the same protocol's signatures
    takes_unsigned: bool = True
    signs_text: bool = False  # reasoning that comes with no signature gets one of ours
    stands_in: bool = False  # for another maker, who is taken to have written what names no maker

    def pack(self, protocol: str, block: Json) -> str:
        if self.id:
            block = block | {_MAKER: self.id}
        packed = base64.urlsafe_b64encode(json.dumps(block).encode()).decode()
        return f"raygate.{protocol}.{packed};"

    def unpack(self, protocol: str, signatures: str) -> list[Json]:
        """Return the blocks that this upstream made. One that names no maker counts as unmarked."""
        blocks = []
        for kind, packed in _PACKED.findall(signatures):
            if kind != protocol:
                continue
            block = _block_in(packed)
            if block is None:
                continue
            maker = block.pop(_MAKER, None)
            is_own = maker == self.id if maker else not self.marks
            if is_own:
                blocks.append(block)
        return blocks

    def first_block(self, protocol: str, signatures: str) -> Json | None:
        return next(iter(self.unpack(protocol, signatures)), None)

    def has_signed(self, protocol: str, signatures: str) -> bool:
        return bool(self.unpack(protocol, signatures) or self.unpack(TEXT, signatures))

    def reasoning_of(self, protocol: str, message: Message) -> str | None:
        """Return a message's reasoning, if this upstream may have it."""
        is_own = self.takes_unsigned
        if message.signatures:
            is_own = self.has_signed(protocol, message.signatures)
        if not is_own:
            return None
        return message.reasoning

    def marked(self, signature: str) -> str:
        mark = _MARK + self.id
        if signature.startswith(mark):
            return signature
        return mark + signature

    def unmarked(self, signature: str) -> str | None:
        """Return a signature as this upstream made it, or None if it is another maker's."""
        mark = _MARK + self.id
        if signature.startswith(mark):
            return signature.replace(mark, "")
        if signature.startswith(_MARK) or self.marks:
            return None
        return signature


NOBODY = Signer("-", marks=True, takes_unsigned=False, stands_in=True)  # for a request that must have no reasoning
