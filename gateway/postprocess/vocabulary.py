"""The bytes that each token id stands for.

Detokenizing by bytes costs the same for every token, however long the reply or broken its UTF-8, and
logprobs need the bytes anyway.
"""

import re
from functools import lru_cache
from typing import Any

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level tokenizers write a printable byte as itself, and the others in order from U+0100.
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary(dict[int, bytes]):
    """Filled on first use of each id, from a `tokenizers.Tokenizer`."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.update({token_id: token.content.encode() for token_id, token in added.items()})
        self._is_byte_level = self._after_text("Ġ") == " "
        self._has_byte_fallback = self._after_text("<0x41>") == "A"

    def __missing__(self, token_id: int) -> bytes:
        # Models pad their vocabulary with ids that the tokenizer lacks.
        token = self._backend.id_to_token(token_id) or ""
        if self._is_byte_level and all(letter in _BYTE_OF_LETTER for letter in token):
            data = bytes(_BYTE_OF_LETTER[letter] for letter in token)
        elif self._has_byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            data = bytes.fromhex(byte[1])
        else:
            data = self._after_text(token).encode() if token else b""
        self[token_id] = data
        return data

    def _after_text(self, token: str) -> str:
        """A decoder strips the space from a text's first token, so each is read in second place."""
        decoder = self._backend.decoder
        return str(decoder.decode(["a", token]))[1:] if decoder else f" {token}"


@lru_cache(maxsize=8)
def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """For one of transformers' tokenizers."""
    return Vocabulary(tokenizer.backend_tokenizer)
