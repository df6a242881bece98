"""Preprocessing and postprocessing as plain calls, for programs that bring their own engine."""

import os
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

from gateway.conversation import Constraint, Conversation, Parsing, Prompt, plan_reply
from gateway.errors import GatewayError, unsupported
from gateway.events import EngineChunk
from gateway.postprocess.reply import Reply
from gateway.postprocess.vocabulary import Vocabulary
from gateway.preprocess.output import OutputPlanner
from gateway.preprocess.prompts import PromptBuilder
from gateway.protocols import PROTOCOLS
from gateway.protocols.responses.stored import StoreFields
from gateway.protocols.wire import as_body
from gateway.tokenizer import Tokenizer, as_tokenizer

if TYPE_CHECKING:
    from gateway.formats.vllm_parsers import Parsers

ProtocolName = Literal["chat", "completions", "responses", "anthropic", "gemini", "infill"]


@dataclass(frozen=True, slots=True)
class Prepared:
    """A request as token ids. `text` and `token_ids` are those of its only prompt."""

    prompts: list[Prompt]
    constraint: Constraint | None
    _conversation: Conversation
    _protocol: str
    _parsing: Parsing | None
    _parsers: "Parsers | None"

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
    def images(self) -> list[bytes | str]:
        """For each placeholder in the prompt, the image's encoded bytes or its URL."""
        return [image.data or image.url for prompt in self.prompts for image in prompt.images]

    @property
    def reasons_first(self) -> bool:
        """Whether the constraint must wait for the end of the model's reasoning."""
        return bool(self._parsing and self._parsing.reasons)

    def _only_prompt(self) -> Prompt:
        if len(self.prompts) > 1:
            raise ValueError(f"This request has {len(self.prompts)} prompts: read `prompts`.")
        return self.prompts[0]


class Preprocessor:
    """Make one for a model and keep it. `chat_template` is Jinja text that replaces the tokenizer's own."""

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] | Tokenizer,
        chat_template: str | None = None,
        *,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self.tokenizer = as_tokenizer(tokenizer)
        self._builder = PromptBuilder(self.tokenizer, chat_template)
        self._parsers = None
        if tool_parser or reasoning_parser:
            from gateway.formats.vllm_grammars import compile_problem
            from gateway.formats.vllm_parsers import Parsers

            self._parsers = Parsers(self.tokenizer, tool_parser, reasoning_parser)
            self._output = OutputPlanner(self._builder, self._parsers, compile_problem)
        else:
            self._output = OutputPlanner(self._builder, None)

    def prepare(self, request: Mapping[str, Any], protocol: ProtocolName = "chat") -> Prepared:
        """Raises GatewayError for a request that the gateway could not read or render."""
        if protocol not in PROTOCOLS:
            raise ValueError(f"`protocol` should be one of {', '.join(PROTOCOLS)}.")
        body = as_body(request)
        if protocol == "responses":
            if StoreFields.read(body).previous_response_id:
                raise unsupported("previous_response_id", "The library stores no responses.")
            body["store"] = False
        conversation = PROTOCOLS[protocol].read(body)
        if self._parsers:
            self._output.check_tools(conversation)
        prompts = self._builder.build(conversation.input, salt=conversation.cache_salt)
        parsing = self._output.parsing(conversation, prompts[0].token_ids)
        return Prepared(prompts, self._output.constraint(conversation), conversation, protocol, parsing, self._parsers)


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
        id = id or uuid.uuid4().hex
        plan = plan_reply(prepared._protocol, prepared._conversation, prepared.prompts, prepared._parsing, id, now)
        self._reply = Reply(plan, _vocabulary_of(as_tokenizer(tokenizer)), prepared._parsers)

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
