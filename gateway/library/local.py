"""This module offers preprocessing and postprocessing as plain calls, for programs that bring their own engine."""

import os
import time
import uuid
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from itertools import islice
from typing import Any, Literal, Self

from msgspec.structs import replace

from gateway.chat_model import ChatModel
from gateway.config.models import ModelSpec, read_chat_template
from gateway.conversation import Constraint, Grammar, Json, Prompt
from gateway.errors import GatewayError, unsupported
from gateway.events import EngineChunk
from gateway.formats.families import OFF, choose_format, jinja_template
from gateway.formats.parsers import Parsers
from gateway.loading import load_model
from gateway.postprocess.reply import LocalReply
from gateway.postprocess.vocabulary import vocabulary_of
from gateway.preprocess.constraints import Compile
from gateway.preprocess.prepare import EngineRequest, prepare
from gateway.preprocess.sampling import SamplingSettings, generation_config, sampling_for
from gateway.protocols import operations, read_next_turn
from gateway.protocols.common.protocol import Operation
from gateway.protocols.common.wire import as_body
from gateway.protocols.responses.stored import StoreFields
from gateway.tokenizer import Tokenizer, as_tokenizer

ProtocolName = Literal["chat", "completions", "responses", "anthropic", "gemini", "infill"]


@dataclass(frozen=True, slots=True)
class Prepared:
    """This is a request as token ids, ready for your engine. `text` and `token_ids` are those of its only prompt."""

    prompts: list[Prompt]
    constraint: Constraint | None
    sampling: SamplingSettings
    _request: EngineRequest
    _parsers: Parsers | None

    @property
    def text(self) -> str:
        """Return the rendered prompt."""
        return self._only_prompt().text

    @property
    def token_ids(self) -> list[int]:
        """Return the prompt's ids, for the engine."""
        return self._only_prompt().token_ids

    @property
    def token_count(self) -> int:
        """Return the number of tokens in all its prompts together."""
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    @property
    def images(self) -> list[bytes | str]:
        """Return the encoded bytes or the URL of the image for each placeholder in the prompt."""
        images: list[bytes | str] = []
        for prompt in self.prompts:
            images += [image.data or image.url for image in prompt.images]
        return images

    @property
    def dropped(self) -> list[str]:
        """Return what was left out of the request, as the server names it in `x-raygate-dropped`."""
        names = set(self._request.dropped)
        if self._request.thinking_budget:  # only the server's replicas can end a thought
            names.add("thinking_budget")
        return sorted(names)

    @property
    def reasons_first(self) -> bool:
        """Return whether the constraint must wait for the end of the model's reasoning."""
        parsing = self._request.parsing
        return parsing is not None and parsing.grammar_waits

    def _only_prompt(self) -> Prompt:
        if len(self.prompts) > 1:
            raise ValueError(f"This request has {len(self.prompts)} prompts: read `prompts`.")
        return self.prompts[0]


class Preprocessor:
    """A preprocessor turns requests into token ids and sampling settings. Make one for each model, and keep it.

    `chat_template` is Jinja text that replaces the tokenizer's own. The constructor uses only the parsers that it is
    given, while `for_model` picks them as the server does.
    """

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] | Tokenizer,
        chat_template: str | None = None,
        *,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        tokenizer = as_tokenizer(tokenizer)
        template = jinja_template(tokenizer, chat_template)
        format = choose_format(tokenizer, template, tool_parser or OFF, reasoning_parser or OFF)
        self._adopt(ChatModel(tokenizer, template, format, _compiler()), defaults={})

    @classmethod
    def for_model(
        cls,
        source: str | os.PathLike[str],
        *,
        chat_template: str | None = None,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> Self:
        """Load a hub id or a folder, with the template, parsers and sampling defaults that the server would choose.

        `chat_template` is Jinja text, or as in the config a file or a built-in name. `"none"` turns a parser off.
        A format that is not known gives a warning.
        """
        spec = ModelSpec(
            name="model", source=os.fspath(source), tool_parser=tool_parser, reasoning_parser=reasoning_parser
        )
        if chat_template and not _is_jinja(chat_template):
            chat_template = read_chat_template(spec.model_copy(update={"chat_template": chat_template}))

        model = load_model(spec, chat_template, _compiler())
        for warning in model.warnings:
            warnings.warn(f"{spec.source}: {warning}", stacklevel=2)

        preprocessor = cls.__new__(cls)
        preprocessor._adopt(model, generation_config(spec.source))
        return preprocessor

    def _adopt(self, model: ChatModel, defaults: Json) -> None:
        self._model = model
        self._defaults = defaults
        self.tokenizer = model.tokenizer
        self.tool_parser = model.format.tool_parser
        self.reasoning_parser = model.format.reasoning_parser

    def prepare(self, request: Mapping[str, Any], protocol: ProtocolName = "chat") -> Prepared:
        """Read and render a request. Raise GatewayError for one that the gateway would refuse."""
        operation = _operation_of(protocol)
        body = as_body(request)
        if operation.is_stored:
            _turn_off_storing(body)

        prepared = prepare(self._model, operation, read_next_turn(operation, body, salt=None))
        sampling = sampling_for(prepared.conversation, self._defaults, self.tokenizer.eos_token_id)

        constraint = prepared.constraint
        is_callers_own = constraint == prepared.conversation.constraint
        if prepared.grammar and not is_callers_own:
            constraint = prepared.grammar.constraint  # this form lacks raygate's own marks and styles
        return Prepared(prepared.prompts, constraint, sampling, prepared, self._model.parsers)


def _is_jinja(chat_template: str) -> bool:
    return "{{" in chat_template or "{%" in chat_template


def _operation_of(protocol: str) -> Operation:
    generating = {operation.name: operation for operation in operations() if operation.read}
    if protocol not in generating:
        raise ValueError(f"`protocol` should be one of {', '.join(generating)}.")
    return generating[protocol]


def _turn_off_storing(body: Json) -> None:
    for name in ("previous_response_id", "conversation"):
        if body.get(name):
            raise unsupported(name, "The library stores no responses.")
    StoreFields.read(body)  # this refuses the values that the server would
    body["store"] = False


def _compiler() -> Compile | None:
    """Return the function that checks a constraint, or None if vLLM and its grammar backends are not installed."""
    if find_spec("vllm"):
        return _compile
    return None


@lru_cache(16)
def _compile(constraint: Constraint) -> Grammar:
    from gateway.formats.backends import grammar_for

    return grammar_for(constraint)


class Postprocessor:
    """A postprocessor turns your engine's tokens for one reply into the bytes to send to the client.

    Those are SSE events if the request said `stream`, and otherwise one JSON body at the end.
    """

    def __init__(
        self,
        prepared: Prepared,
        tokenizer: str | os.PathLike[str] | Tokenizer,
        *,
        id: str | None = None,
        created: int | None = None,
    ) -> None:
        now = time.time() if created is None else created
        plan = prepared._request.reply_plan(id or uuid.uuid4().hex, now)
        plan = replace(plan, completed=created)
        vocabulary = vocabulary_of(as_tokenizer(tokenizer))
        self._reply = LocalReply(plan, vocabulary, prepared._parsers)

    @property
    def done(self) -> bool:
        """Return whether the reply is whole or has failed. A stop string ends it before the engine knows."""
        return self._reply.done

    def push(self, chunk: EngineChunk) -> list[bytes]:
        """Take the engine's next tokens, and return what to send to the client, which may be nothing yet."""
        return self._reply.push(chunk)

    def push_many(self, chunks: Iterable[EngineChunk], limit: int | None = None) -> tuple[list[bytes], int]:
        """Take chunks until `limit` or the reply's end. Return what to send, and how many chunks were taken."""
        if self.done:
            return [], 0
        wire: list[bytes] = []
        taken = 0
        for chunk in islice(chunks, limit):
            wire += self._reply.push(chunk)
            taken += 1
            if self.done:
                break
        return wire, taken

    def fail(self, error: GatewayError) -> list[bytes]:
        """End the reply with the protocol's error."""
        return self._reply.fail(error)
