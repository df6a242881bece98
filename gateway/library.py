"""Preprocessing and postprocessing as plain calls, for programs that bring their own engine."""

import os
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

from gateway.conversation import Constraint, Conversation, Prompt, plan_reply
from gateway.errors import GatewayError
from gateway.events import EngineChunk
from gateway.postprocess.reply import Reply
from gateway.postprocess.vocabulary import Vocabulary
from gateway.preprocess.prompts import PromptBuilder
from gateway.protocols import PROTOCOLS
from gateway.protocols.wire import as_body
from gateway.tokenizer import Tokenizer, as_tokenizer


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request as token ids. `text` and `token_ids` are those of its only prompt."""

    prompts: list[Prompt]
    _conversation: Conversation
    _protocol: str

    @property
    def text(self) -> str:
        return self._only_prompt().text

    @property
    def token_ids(self) -> list[int]:
        return self._only_prompt().token_ids

    @property
    def token_count(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    @property
    def constraint(self) -> Constraint | None:
        return self._conversation.constraint

    def _only_prompt(self) -> Prompt:
        if len(self.prompts) > 1:
            raise ValueError(f"This request has {len(self.prompts)} prompts: read `prompts`.")
        return self.prompts[0]


class Preprocessor:
    """Make one for a model and keep it. `chat_template` is Jinja text that replaces the tokenizer's own."""

    def __init__(self, tokenizer: str | os.PathLike[str] | Tokenizer, chat_template: str | None = None) -> None:
        self.tokenizer = as_tokenizer(tokenizer)
        self._builder = PromptBuilder(self.tokenizer, chat_template)

    def prepare(self, request: Mapping[str, Any], protocol: Literal["chat", "completions"] = "chat") -> Prepared:
        """Raises GatewayError for a request that the gateway could not read or render."""
        conversation = PROTOCOLS[protocol].read(as_body(request))
        return Prepared(self._builder.build(conversation.input), conversation, protocol)


@lru_cache(maxsize=8)
def _vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    return Vocabulary(tokenizer.backend_tokenizer)


class Postprocessor:
    """One reply. Its wire chunks are SSE events if the request said `stream`, else one JSON body at the end."""

    def __init__(
        self,
        prepared: Prepared,
        tokenizer: str | os.PathLike[str] | Tokenizer,
        *,
        id: str | None = None,
        created: int | None = None,
    ) -> None:
        now = time.time() if created is None else created
        plan = plan_reply(prepared._protocol, prepared._conversation, prepared.prompts, id or uuid.uuid4().hex, now)
        self._reply = Reply(plan, _vocabulary_of(as_tokenizer(tokenizer)))

    @property
    def done(self) -> bool:
        """True once the reply is whole or has failed. A stop string makes it so before the engine knows."""
        return self._reply.done

    def push(self, chunk: EngineChunk) -> list[bytes]:
        return self._reply.push(chunk)

    def push_many(self, chunks: Iterable[EngineChunk], limit: int | None = None) -> tuple[list[bytes], int]:
        """Takes chunks until `limit` or the reply's end. Returns the wire chunks and how many it took."""
        wire: list[bytes] = []
        taken = 0
        for chunk in islice(chunks, 0 if self.done else limit):
            wire += self._reply.push(chunk)
            taken += 1
            if self.done:
                break
        return wire, taken

    def fail(self, error: GatewayError) -> list[bytes]:
        """Ends the reply with the protocol's error."""
        return self._reply.fail(error)
