"""These types hold a request in no protocol's terms. Readers make them, and all later stages read only them."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

import orjson
from msgspec import Struct, structs

from gateway.errors import GatewayError, too_complex

Json = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]
INSTRUCTING_ROLES = ("system", "developer")
# An ending says what follows the last message: the start of an assistant turn, more of that message, or nothing.
Ending = Literal["new_turn", "continue", "none"]
Task = Literal["generate", "embed", "rerank", "transcribe"]
ToolMode = Literal["none", "auto", "required"]
# A model sees every tool as a function. The kind says how a call goes back to the client.
ToolKind = Literal["function", "free_text", "tool_search"]
FREE_TEXT_KEY = "input"
RAW_ARGUMENTS_KEY = "_raw_arguments"
PDF = "application/pdf"
MAX_MESSAGES = 16384
MAX_TOOLS = 2048
MAX_CHARACTERS = 1 << 23  # about two million tokens


def check_characters(value: Any) -> None:
    """Refuse too much text. Call this ahead of joining or scanning a request's texts, which nothing can interrupt."""
    if _characters_in(value) > MAX_CHARACTERS:
        message = f"A request's text may have up to {MAX_CHARACTERS} characters. Reduce the length of the messages."
        raise GatewayError(message, 400, "context_length_exceeded")


def _characters_in(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Message):
        return value.characters
    if isinstance(value, dict):
        return sum(map(_characters_in, value)) + sum(map(_characters_in, value.values()))
    if isinstance(value, Struct):
        value = structs.astuple(value)
    if isinstance(value, list | tuple):
        return sum(map(_characters_in, filter(None, value)))
    return 0


def qualified(name: str, namespace: str | None) -> str:
    """Return the name by which a model knows a tool."""
    if not namespace:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def arguments_object(arguments: str) -> dict[str, Any] | None:
    """Parse a call's arguments. Return None for JSON that is cut off, malformed or no object."""
    try:
        value = orjson.loads(arguments)
    except orjson.JSONDecodeError:
        return None
    if isinstance(value, dict):
        return value
    return None


def unquoted(arguments: str) -> str:
    """Return what is inside a JSON string, since some models and clients encode arguments twice."""
    if arguments.lstrip().startswith('"'):
        with suppress(orjson.JSONDecodeError):
            return str(orjson.loads(arguments))
    return arguments


class ToolCall(Struct, frozen=True):
    """This is a call that the assistant made in an earlier turn."""

    id: str
    name: str
    arguments: str  # JSON as the model wrote it, so perhaps cut off

    @property
    def input(self) -> Json:
        """Return the arguments as the object that templates and upstreams need. Other text becomes one argument."""
        if self.arguments.strip() in ("", "null"):
            return {}
        value = arguments_object(unquoted(self.arguments))
        if value is None:
            return {RAW_ARGUMENTS_KEY: self.arguments}
        return value

    @property
    def valid_arguments(self) -> str:
        """Return `input` as JSON, in the model's own spelling where that is an object."""
        text = unquoted(self.arguments)
        if arguments_object(text) is None:
            return orjson.dumps(self.input).decode()
        return text


class Image(Struct, frozen=True):
    """An image has either `data` or a `url`. A PDF counts as one too, and so does any part that has a `problem`."""

    param: str  # its place in the request
    data: bytes = b""  # still encoded
    media_type: str = ""
    url: str = ""
    detail: str | None = None
    is_old: bool = False  # the user has not just sent it
    problem: str = ""  # why it cannot be read
    file_name: str = ""
    what: str = "an image"  # as a note calls it
    heading: str = ""  # the file's title and context, which stand just ahead of it as text

    @property
    def is_pdf(self) -> bool:
        return self.media_type == PDF


Piece = str | Image


class Message(Struct, frozen=True):
    """This is one message of a dialogue."""

    role: Role
    text: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    signatures: str = ""  # an upstream's signed reasoning
    mixed: tuple[Piece, ...] = ()  # text and images in their order, if there is an image
    custom_role: str | None = None  # shown in place of `user`, by a template that takes any role

    @classmethod
    def of(cls, role: Role, pieces: Iterable[Piece], separator: str = "\n", **others: Any) -> "Message":
        """Make a message from texts and images. Texts that follow each other are joined with `separator`."""
        pieces = list(pieces)
        check_characters(pieces)

        joined: list[Piece] = []
        for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
            if is_text:
                joined.append(separator.join(map(str, run)))
            else:
                joined += run

        texts = [piece for piece in joined if isinstance(piece, str)]
        has_images = len(texts) < len(joined)
        mixed: tuple[Piece, ...] = ()
        if has_images:
            mixed = tuple(piece for piece in joined if piece)
        return cls(role, separator.join(texts), mixed=mixed, **others)

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return self.mixed or (self.text,)

    @property
    def images(self) -> list[Image]:
        if not self.mixed:
            return []
        return [piece for piece in self.mixed if isinstance(piece, Image)]

    @property
    def characters(self) -> int:
        """Count the characters of all its texts."""
        count = len(self.role) + len(self.text) + len(self.signatures)
        for text in (self.name, self.reasoning, self.tool_call_id, self.custom_role):
            if text:
                count += len(text)
        for call in self.tool_calls:
            count += len(call.id) + len(call.name) + len(call.arguments)
        if self.mixed:  # its other pieces repeat the text
            count += _characters_in(self.images)
        return count


class Tool(Struct, frozen=True):
    """This is a tool that the client offers to the model."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    kind: ToolKind = "function"
    namespace: str | None = None
    text_grammar: tuple[str, str] | None = None  # of a free-text tool: its syntax and its definition

    @property
    def full_name(self) -> str:
        return qualified(self.name, self.namespace)


class ToolChoice(Struct, frozen=True):
    """This says whether the model may or must call tools, and which."""

    mode: ToolMode = "auto"
    among: list[str] | None = None  # full names; None for all of the tools
    parallel: bool = True


class Dialogue(Struct, frozen=True):
    """A dialogue is input that goes through the chat template."""

    messages: list[Message]
    tools: list[Tool] = []
    ending: Ending = "new_turn"
    template_kwargs: dict[str, Any] = {}
    tool_choice: ToolChoice = ToolChoice()
    thinking_budget: int | None = None  # in tokens
    documents: list[Json] = []
    add_special_tokens: bool = False
    drops_old_turns: bool = False  # to fit the window

    def __post_init__(self) -> None:
        if len(self.messages) > MAX_MESSAGES:
            raise too_complex(f"A request may have up to {MAX_MESSAGES} messages.")
        if len(self.tools) > MAX_TOOLS:
            raise too_complex(f"A request may have up to {MAX_TOOLS} tools.")

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        return [tool for tool in self.tools if choice.among is None or tool.full_name in choice.among]


class RawPrompts(Struct, frozen=True):
    """This is input that the caller has already put in the model's format."""

    prompts: list[str] | list[list[int]]
    add_special_tokens: bool = True


class Infill(Struct, frozen=True):
    """This is code with a gap for the model to fill. It makes one prompt for each of `prefixes`."""

    prefixes: list[str]
    suffix: str
    param: str  # the field that asked for it
    files: list[tuple[str, str]] = []  # the name and text of other code, the least important first
    may_cut: bool = False  # to fit the window


Input = Dialogue | RawPrompts | Infill


class Constraint(Struct, frozen=True):
    """The output must match this. `value` is JSON text for `json_schema`, `choice` and `structural_tag`."""

    kind: Literal["json_schema", "regex", "choice", "grammar", "structural_tag"]
    value: str


class Grammar(Struct, frozen=True):
    """A grammar is a constraint that has been compiled once. If it has `lark`, llguidance runs that in its place."""

    constraint: Constraint
    lark: str | None = None


class Sampling(Struct, frozen=True, omit_defaults=True):
    """This says how to draw tokens, under vLLM's names. None leaves a setting to the model's generation config."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stop_token_ids: list[int] | None = None
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None  # how many alternatives to give for each token
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None  # in place of the likeliest
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None


class Details(Struct, frozen=True):
    """vLLM's clients can ask a reply to show these besides its text."""

    token_ids: bool = False
    ids_for_tokens: bool = False  # in logprobs
    prompt_logprobs: int | None = None
    prompt_text: bool = False


class Delivery(Struct, frozen=True):
    """This says how tokens become the reply."""

    stream: bool = False
    stream_usage: bool = False
    stop: list[str] = []
    include_stop: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    show_reasoning: bool = True
    as_json_array: bool = False  # a stream that is not SSE
    repeated_fields: bytes = b"{}"  # a JSON object of what the reply repeats from the request
    min_indent: int = 0  # a line after the first that has less ends the reply
    as_json_lines: bool = False  # a Responses stream for the gateway itself, with one event on each line
    details: Details = Details()
    running_usage: bool = False  # in every chunk
    as_function_call: bool = False  # the form that Chat had before tools
    reply_id: str | None = None
    shows_cache_writes: bool = False
    reasoning_as_summary: bool = False


class Cut(Struct, frozen=True):
    """A request can ask with this for its prompt to be cut to a number of tokens."""

    tokens: int | None  # None for as many as fit
    keeps_start: bool = False


class ThinkingBudget(Struct, frozen=True):
    """A replica uses this to end a thought that runs too long, by writing the `closing` ids for the model."""

    tokens: int  # of the reply, so with a start marker that the model writes
    start: str  # empty if the prompt has opened the thought
    ends: list[str]
    closing: list[int]


class CacheQuestion(Struct, frozen=True):
    """A later request may name this one's reply, to learn why it misses the cache. This one may name one too."""

    earlier_reply: str | None  # its id, with no prefix
    param: str


class CacheComparison(Struct, frozen=True):
    """This says how a prompt differs from the one that its client has named."""

    kind: str  # what has changed, or `unchanged`, `not_found` or `unavailable`
    missed_tokens: int = 0  # about how many could have come from the cache but for that change
    reusable_tokens: int = 0  # of the earlier prompt
    sure_tokens: int = 0  # With no change, an engine that still has the earlier prompt finds at least these.


class Conversation(Struct, frozen=True):
    """This is a whole request to generate, which is the same whichever protocol it came in."""

    model: str
    input: Input
    sampling: Sampling
    delivery: Delivery
    n: int = 1  # choices for each prompt
    constraint: Constraint | None = None
    cache_salt: str | None = None
    constraint_param: str = "response_format"  # the field that an error about the constraint names
    is_strict: bool = False  # a local model always keeps to a schema, and OpenAI only when told to
    cut: Cut | None = None
    dropped: frozenset[str] = frozenset()  # the places in the request of all that reading has left out
    cache_question: CacheQuestion | None = None

    @property
    def may_be_cut(self) -> bool:
        source = self.input
        drops_old_turns = isinstance(source, Dialogue) and source.drops_old_turns
        cuts_code = isinstance(source, Infill) and source.may_cut
        return self.cut is not None or drops_old_turns or cuts_code

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.input, Dialogue):
            return self.input.callable_tools
        return []

    @property
    def schema(self) -> str | None:
        """Return the JSON Schema that the answer must match, if there is one."""
        if self.constraint and self.constraint.kind == "json_schema":
            return self.constraint.value
        return None


class Prompt(Struct, frozen=True):
    """This is an input that has been rendered and tokenized for one model."""

    text: str
    token_ids: list[int]  # with a placeholder for each image, which the engine expands
    images: list[Image] = []
    is_cut: bool = False


class Parsing(Struct, frozen=True):
    """This tells a model's parsers what a reply may hold besides text."""

    reasons: bool  # whether the reply begins inside its reasoning
    opening: list[int]  # the prompt's last ids, which open the assistant's turn
    switches: dict[str, Any]  # the template's plain variables, which parsers also read
    tools: list[Tool] = []  # without their descriptions
    tool_choice: ToolChoice = ToolChoice()
    may_reason: bool = False  # whether the model may begin its reasoning itself
    grammar_has_reasoning: bool = False  # the request's grammar covers the whole reply, and knows its markers as text
    # This says what belongs to the answer, of the whitespace that follows a thought.
    keeps_whitespace: Literal["indent", "none", "all"] = "indent"

    @property
    def grammar_waits(self) -> bool:
        """Return whether the engine must hold the request's grammar back until the reasoning has ended."""
        return self.reasons and not self.grammar_has_reasoning


class Opened(Struct, frozen=True):
    """This records what a Responses client was told while an earlier model was being tried."""

    response_id: str
    events: int


class ReplyPlan(Struct, frozen=True):
    """This has all that postprocessing must know of a request. Choice `i` answers prompt `i // n`."""

    operation: str  # that the client asked for
    id: str
    created: int
    model: str  # the name that the client asked for, whichever model answers
    prompt_lengths: list[int]
    n: int = 1
    delivery: Delivery = Delivery()
    min_tokens: int = 0
    echo_only: bool = False  # the engine must make a token, but the client asked for none
    echoes: list[Prompt] = []
    parsing: Parsing | None = None
    opened: Opened | None = None
    window: int | None = None
    is_cut: bool = False  # the prompt, to fit the window
    schema: str | None = None  # that a finished answer must keep to
    call_schemas: dict[tuple[str | None, str], str] = {}  # of strict tools, by namespace and name
    prompts: list[Prompt] = []  # if `delivery.details` needs them
    echo_logprobs: int | None = None
    sampling_defaults: Json = {}  # the model's
    fingerprint: str | None = None  # of the model's version
    completed: int | None = None  # by default, the time at its end
    cache_comparison: CacheComparison | None = None
    is_transcribed: bool = False  # for a capture
    scored_tokens: int = 0  # how many of the prompt's last tokens a replay wants the scores of

    @property
    def choices(self) -> int:
        return len(self.prompt_lengths) * self.n
