"""Most events differ from the last only in their text. Those are renamed without being parsed."""

import re
from contextlib import suppress

# A member that no repair reads, with a valid string. `obfuscation` is OpenAI's padding.
_TEXT_MEMBER = re.compile(
    rb'("(?:content|text|reasoning|reasoning_content|thinking|obfuscation)": ?'
    rb'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+")'
)


class RenameFastPath:
    def __init__(self) -> None:
        self._given: list[bytes] = []
        self._written: list[bytes] = []

    def learn(self, event: bytes, written: bytes) -> None:
        given_pieces, written_pieces = _TEXT_MEMBER.split(event), _TEXT_MEMBER.split(written)
        # With no escape around them, the members cannot be the inside of some other string.
        if given_pieces[1::2] == written_pieces[1::2] and b"\\" not in b"".join(given_pieces[::2]):
            self._given, self._written = given_pieces[::2], written_pieces[::2]

    def write(self, event: bytes) -> bytes | None:
        if self._given and (pieces := _TEXT_MEMBER.split(event))[::2] == self._given:
            pieces[::2] = self._written
            with suppress(UnicodeDecodeError):
                event.decode()
                return b"".join(pieces)
        return None
