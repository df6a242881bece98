"""A prompt is built here from pieces that are each tokenized alone, as the models' own encoders do."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from gateway.conversation import Ending, Json
from gateway.errors import ConfigError
from gateway.preprocess.renderer import Renderer
from gateway.preprocess.special_tokens import blind_copy
from gateway.tokenizer import Tokenizer, encode_all


class Marker(str):
    """A piece of this class is one control token. Any other piece is text, whatever it spells."""

    __slots__ = ()


class PieceRenderer(Renderer):
    """A family's renderer yields a prompt's pieces, and this class turns them into ids."""

    makes_ids = True
    markers: tuple[Marker, ...]  # that every tokenizer of the family has

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added: dict[str, int] = tokenizer.get_added_vocab()
        for marker in self.markers:
            if marker not in self._added:
                raise ConfigError(f"its tokenizer lacks the token {marker}, which this family's chats have")

    @cached_property
    def _blind(self) -> Any:
        return blind_copy(self._backend, set(self._added.values()))

    @abstractmethod
    def pieces(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> Iterator[str]: ...

    def render(self, messages: list[Json], tools: list[Json], ending: Ending, variables: Json) -> list[int]:
        pieces = list(self.pieces(messages, tools, ending, variables))
        # Most of an agent's pieces are the same few words, so each text is tokenized once.
        texts = list({piece for piece in pieces if not isinstance(piece, Marker)})
        ids_of_text = dict(zip(texts, encode_all(self._blind, texts), strict=True))

        token_ids = []
        for piece in pieces:
            if isinstance(piece, Marker):
                token_ids.append(self._added[piece])
            else:
                token_ids += ids_of_text[piece]
        return token_ids


def thinks(variables: Json) -> bool:
    """Say whether a request leaves thinking on, under either name of the switch."""
    return variables.get("enable_thinking") is not False and variables.get("thinking") is not False


def text_of(message: Json) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)
