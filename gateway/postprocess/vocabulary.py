"""This module finds the bytes that each token id stands for.

Detokenizing by bytes costs the same for every token, however long the reply or broken its UTF-8, and
logprobs need the bytes anyway.
"""

import codecs
import re
from functools import lru_cache
from typing import Any

# A token may end inside a character. This decoder keeps such bytes until the rest of the character comes.
Utf8Decoder = codecs.getincrementaldecoder("utf-8")

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Return the byte for each letter of a byte-level tokenizer.

    It writes a printable byte as itself, and the other bytes in order from U+0100.
    """
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    unprintable = [byte for byte in range(0x100) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    for rank, byte in enumerate(unprintable):
        alphabet[chr(0x100 + rank)] = byte
    return alphabet


_BYTE_OF_LETTER = _byte_level_alphabet()


class Vocabulary(dict[int, bytes]):
    """Decoders look up a token's bytes here. Each id is read from a `tokenizers.Tokenizer` when it is first used."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._is_byte_level = self._decode_mid_text("Ġ") == " "
        self._has_byte_fallback = self._decode_mid_text("<0x41>") == "A"

        # Gemma adds its runs of spaces as tokens, and spells them as it does in words. So those need the decoder.
        literal_ids = self.added_ids if self._is_byte_level else self.special_ids
        self.update({token_id: added[token_id].content.encode() for token_id in literal_ids})

    def __missing__(self, token_id: int) -> bytes:
        data = self._bytes_of(self._backend.id_to_token(token_id))
        self[token_id] = data
        return data

    def _bytes_of(self, token: str | None) -> bytes:
        if not token:  # models pad their vocabulary with ids that the tokenizer lacks
            return b""
        if self._is_byte_level and all(letter in _BYTE_OF_LETTER for letter in token):
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        if self._has_byte_fallback:
            fallback = _FALLBACK_BYTE.fullmatch(token)
            if fallback:
                return bytes.fromhex(fallback[1])
        return self._decode_mid_text(token).encode()

    def _decode_mid_text(self, token: str) -> str:
        """Decode a token as the second of a text, since a decoder strips the space from the first."""
        decoder = self._backend.decoder
        if not decoder:
            return f" {token}"
        return str(decoder.decode(["a", token]))[1:]


def all_tokens(tokenizer: Any) -> list[bytes]:
    """Return the bytes of every token of one of transformers' tokenizers, and keep none of them."""
    vocabulary = Vocabulary(tokenizer.backend_tokenizer)
    size = max(len(tokenizer), max(vocabulary.added_ids, default=0) + 1)
    return [vocabulary[token_id] for token_id in range(size)]


@lru_cache(maxsize=8)
def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Return the vocabulary of one of transformers' tokenizers."""
    return Vocabulary(tokenizer.backend_tokenizer)
