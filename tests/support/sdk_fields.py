"""Tries every request field and part type in the three SDKs' types, and observes what reading does with each.

`python -m tests.support.sdk_fields` writes the table of outcomes again. Read its diff before you keep it.
"""

import base64
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from anthropic.types import message_create_params as anthropic
from anthropic.types.beta import message_create_params as anthropic_beta
from google.genai import types as gemini
from msgspec.structs import replace
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from pydantic.alias_generators import to_camel
from typing_extensions import NotRequired, Required, TypedDict, get_type_hints, is_typeddict  # noqa: UP035

from gateway.errors import GatewayError
from gateway.pooling.batch import Pooled
from gateway.protocols import operation_named, read_batch, read_conversation
from gateway.protocols.common.old_images import images_in, not_shown
from gateway.protocols.common.wire import to_json
from gateway.protocols.responses.stored import StoreFields

TABLE = Path(__file__).with_suffix(".txt")
OBEYED, REFUSED, DROPPED, SILENT = OUTCOMES = ("obeyed", "refused", "dropped", "no effect")
_MOST_VALUES = 8  # of a longer list of words, such as the names of models, two are tried

# Google's SDK has no type for the body. It makes one from a config, and keeps some of that config to itself.
_CONFIG = get_type_hints(gemini.GenerateContentConfigDict)
_OF_SDK = ("http_options", "should_return_http_response", "automatic_function_calling", "automatic_continuation")
_AT_TOP = ("safety_settings", "tool_config", "labels", "cached_content", "service_tier", "continuation_token")
_AT_TOP += ("store", "cache_control", "model_armor_config")
_GENERATION = {
    name: kind for name, kind in _CONFIG.items() if name not in (*_OF_SDK, *_AT_TOP, "tools", "system_instruction")
} | get_type_hints(gemini.GenerationConfigDict)
UserContent = TypedDict("UserContent", get_type_hints(gemini.ContentDict) | {"role": Literal["user"]}, total=False)
ModelContent = TypedDict("ModelContent", get_type_hints(gemini.ContentDict) | {"role": Literal["model"]}, total=False)
GeminiBody = TypedDict(
    "GeminiBody",
    {name: _CONFIG[name] for name in _AT_TOP}
    | {
        "contents": list[UserContent | ModelContent],
        "system_instruction": gemini.ContentDict,
        "tools": list[gemini.ToolDict],
        "generation_config": TypedDict("Generation", _GENERATION, total=False),
    },
    total=False,
)
_EMBEDDING = {name: kind for name, kind in get_type_hints(gemini.EmbedContentConfigDict).items() if name not in _OF_SDK}
GeminiEmbedding = TypedDict("GeminiEmbedding", _EMBEDDING, total=False)


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


_PNGS = [_encoded(b"\x89PNG" + end) for end in (b"a", b"b")]
_URLS = ["https://a.example/1", "https://a.example/2"]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
# Two values that make sense for a field of this name. Any other gets two words or two numbers.
_VALUES: dict[str, Any] = {
    **dict.fromkeys(["url", "image_url", "file_url", "file_uri"], _URLS),
    **dict.fromkeys(["content", "output"], ("Some text", "Other text")),
    "arguments": ['{"a":1}', '{"a":2}'],
    "refusal": ["No", "Never"],
    "role": ["system"],
    "top_k": [2],
    **dict.fromkeys(["temperature", "top_p"], (0.5, 0.25)),
    "data": _PNGS,
    "file_data": [f"data:text/plain;base64,{_encoded(text)}" for text in (b"tea", b"milk")],
    "mime_type": ["image/png", "image/jpeg"],
    "response_mime_type": ["application/json"],
    "logit_bias": [{"1": 1}],
    "thinking_budget": [5],
}
# What an object needs before its other fields mean anything, where its type does not require it.
_NEEDED: dict[str, dict[str, Any]] = {
    "UserContent": {"role": "user", "parts": [{"text": "Hi"}]},
    "ModelContent": {"role": "model", "parts": [{"text": "Hi"}]},
    "ContentDict": {"parts": [{"text": "Hi"}]},
    "PartDict": {"text": "word"},
    "BlobDict": {"data": _PNGS[0], "mime_type": "image/png"},
    "FunctionResponseBlobDict": {"data": _PNGS[0], "mime_type": "image/png"},
    "FileDataDict": {"file_uri": _URLS[0], "mime_type": "image/png"},
    "FunctionResponseFileDataDict": {"file_uri": _URLS[0], "mime_type": "image/png"},
    "FunctionCallDict": {"name": "word"},
    "FunctionResponseDict": {"name": "word"},
    "FunctionDeclarationDict": {"name": "word"},
    "SchemaDict": {"properties": {"first": {}, "word": {}}},
    "Generation": {"response_logprobs": True},
    "JSONSchema": {"schema": _SCHEMA},
    "ResponseInputImageParam": {"image_url": _URLS[0]},
    "ResponseInputImageContentParam": {"image_url": _URLS[0]},
    "ResponseComputerToolCallOutputScreenshotParam": {"image_url": _URLS[0]},
    "FileFile": {"file_data": _VALUES["file_data"][0]},
    "ResponseInputFileParam": {"file_data": _VALUES["file_data"][0]},
    "ResponseInputFileContentParam": {"file_data": _VALUES["file_data"][0]},
    "ChatCompletionAssistantMessageParam": {"content": "Some text"},
    "ChatCompletionAllowedToolsParam": {"tools": [{"type": "function", "function": {"name": "word"}}]},
    "ToolChoiceAllowedParam": {"tools": [{"type": "function", "name": "word"}]},
    "ToolSearchToolParam": {"execution": "client"},
    "BetaSystemMessageParam": {"content": "Some text"},
    "SystemMessageParam": {"content": "Some text"},
    "BetaCompactionBlockParam": {"content": "A summary"},
    "ResponseReasoningItemParam": {"summary": [{"text": "A summary"}]},
}
_NAMES = ("word", "other", "third")
_TURNS = [{"role": "user", "content": "Before"}, {"role": "user", "content": "Next"}]


class Api(NamedTuple):
    operation: str
    body_type: Any
    body: dict[str, Any]  # a value that is tried in one of its lists goes ahead of what is there


_CLAUDE = {"messages": _TURNS, "tools": [{"name": name, "defer_loading": name == "other"} for name in _NAMES]}
APIS = {
    "chat": Api(
        "chat",
        chat.CompletionCreateParamsStreaming,
        {"messages": _TURNS, "logprobs": True, "tools": [{"function": {"name": name}} for name in _NAMES]},
    ),
    "completions": Api("completions", completion_create_params.CompletionCreateParamsStreaming, {"prompt": "Next"}),
    "embeddings": Api("embeddings", embedding_create_params.EmbeddingCreateParams, {"input": "Next"}),
    "responses": Api(
        "responses",
        responses.ResponseCreateParamsStreaming,
        {"input": _TURNS, "tools": [{"name": name} for name in _NAMES]},
    ),
    "anthropic": Api("anthropic", anthropic.MessageCreateParamsStreaming, _CLAUDE),
    "anthropic-beta": Api("anthropic", anthropic_beta.MessageCreateParamsStreaming, _CLAUDE),
    "gemini": Api(
        "gemini", GeminiBody, {"contents": ["Next"], "tools": [{"functionDeclarations": [{"name": n} for n in _NAMES]}]}
    ),
    "gemini-embeddings": Api("embed_content", GeminiEmbedding, {"content": "Next"}),
}


class Seen(NamedTuple):
    """What reading one request gave."""

    read: Any = None
    dropped: frozenset[str] = frozenset()
    error: GatewayError | None = None


def observe(operation_name: str, body: dict[str, Any]) -> Seen:
    """What a reply only repeats from the request does not count as read."""
    operation = operation_named(operation_name)
    body = {"model": "m"} | body
    try:
        if operation.read_batch:
            batch = read_batch(operation, body)
            reply = to_json(batch.body(Pooled([bytes(4)], 1, [])))
            return Seen((batch.items, batch.truncation, reply), batch.dropped)
        conversation = read_conversation(operation, body)
    except GatewayError as error:
        return Seen(error=error)
    dropped = conversation.dropped | not_shown(conversation.input, images_in(conversation.input))
    delivery = replace(conversation.delivery, repeated_fields=b"")
    read = repr(replace(conversation, dropped=frozenset(), delivery=delivery))  # as text, so that order counts
    if operation.is_stored:
        stored = StoreFields.read(body)
        return Seen((read, stored.store, stored.previous_response_id), dropped)
    return Seen(read, dropped)


def _choices(kind: Any) -> list[Any]:
    """Returns the types of a union, without their annotations."""
    origin = get_origin(kind)
    if origin in (Required, NotRequired, Annotated):
        return _choices(get_args(kind)[0])
    if origin in (Union, UnionType):
        return [choice for member in get_args(kind) for choice in _choices(member)]
    is_reply_class = hasattr(kind, "model_fields")  # each has a twin among the request's types
    return [] if kind is NoneType or is_reply_class else [kind]


def _item_type(kind: Any) -> Any:
    if getattr(get_origin(kind), "__name__", "") in ("Iterable", "list", "Sequence", "SequenceNotStr"):
        return get_args(kind)[0]
    return None


def _words(kind: Any) -> list[Any]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return [member.value for member in kind]
    return []


@cache
def _fields(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _samples(kind: Any, name: str) -> list[Any]:
    """Returns values of a type that is no union."""
    if is_typeddict(kind):
        return [_least(kind)]
    if words := _words(kind):
        return words if len(words) <= _MOST_VALUES else words[:2]
    if item := _item_type(kind):
        return [[sample] for sample in _samples(_choices(item)[0], name)]
    if name in _VALUES:
        return list(_VALUES[name])
    plain = {str: ["word", "other"], bytes: ["d29yZA=="], bool: [True, False], int: [2, 3], float: [0.5, 1.5]}
    return plain.get(kind, [_SCHEMA, _SCHEMA | {"required": ["a"]}])


def _least(kind: Any) -> dict[str, Any]:
    required = {name: field for name, field in _fields(kind).items() if get_origin(field) is Required}
    least = {name: _samples(_choices(field)[0], name)[0] for name, field in required.items()}
    if "description" in _fields(kind) and least.get("name") == "word":
        least["name"] = "new"  # the definition of a tool, while any other name refers to one that is offered
    return least | _NEEDED.get(kind.__name__, {})


def _tag(kind: Any) -> str:
    """Returns what tells one type of a union from the others."""
    words = [_words(_choices(_fields(kind)[name])[0]) for name in ("type", "role") if name in _fields(kind)]
    return str(next((given[0] for given in words if given), ""))


class Finding(NamedTuple):
    holder: str  # the path of the object that has the field
    field: str  # with `=value` for one of a few words, or `(type)` for one of several types
    outcome: str
    error: GatewayError | None = None


class _Walk:
    """Each type is entered once for each type of message or item, at the shortest path that leads to it."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._is_gemini = api.body_type in (GeminiBody, GeminiEmbedding)
        self._entered: set[tuple[Any, str]] = set()
        self._waiting: list[tuple[Any, str, Callable[[Any], dict[str, Any]]]] = []

    def findings(self) -> Iterator[Finding]:
        self._waiting.append((self._api.body_type, "", lambda body: body))
        for kind, path, placed in self._waiting:
            least = _least(kind) if path else self._api.body
            for name, field in _fields(kind).items():
                yield from self._try_field(name, field, path, least, placed)

    def _try_field(self, name: str, field: Any, path: str, least: dict, placed: Callable) -> Iterator[Finding]:
        label = to_camel(name) if self._is_gemini else name
        rest = {key: value for key, value in least.items() if key != name}
        kept = least[name] if not path and isinstance(least.get(name), list) else []
        if name == "content" and isinstance(least.get(name), str):  # a part must add to the text, to count as read
            kept = [{"type": "text", "text": least[name]}]

        def body_with(value: Any) -> dict[str, Any]:
            if isinstance(value, list):
                value = value + kept
            body = placed(rest | {name: value})
            if "functions" in body:  # the form that came before tools
                body.pop("tools", None)
            return body

        for choice in _choices(field):
            item = _item_type(choice)
            for kind in _choices(item or choice):

                def body_of(value: Any, is_list: bool = bool(item)) -> dict[str, Any]:
                    return body_with([value] if is_list else value)

                place = label + "[]" * bool(item)
                if is_typeddict(kind):
                    place += f"({_tag(kind)})" if _tag(kind) else ""
                    self._enter(kind, f"{path}.{place}".lstrip("."), body_of)
                    has_content = bool(_least(kind))
                    if not has_content:  # its fields say what becomes of it
                        continue
                samples = _samples(kind, name)
                if name in least and not is_typeddict(kind) and len(samples) == 1 and samples[0] == least[name]:
                    continue  # the tag of its object, which was tried as a whole
                for sample in samples:
                    shown = f"{place}={sample}" if _words(kind) else place
                    other = self._other(body_of, sample, samples, least, name, placed)
                    finding = self._compare(path, shown, body_of(sample), other)
                    if sample is True and finding.outcome == SILENT and False in samples:
                        continue  # perhaps true is its default
                    yield finding
                    if not _words(kind):
                        break

    def _other(self, body_of: Callable, sample: Any, samples: list, least: dict, name: str, placed: Callable) -> dict:
        """Returns the request to compare with: one without the field, or with another value if it needs one."""
        usual = placed(least)
        if body_of(sample) != usual:
            return usual
        others = [other for other in samples if other != sample]
        if others:
            return body_of(others[0])
        return placed({key: value for key, value in least.items() if key != name})

    def _enter(self, kind: Any, path: str, placed: Callable) -> None:
        top = path.partition(".")[0]
        is_by_role = top.startswith(("messages", "contents")) and "(tool_definition)" not in path
        key = (kind, top if is_by_role else re.split(r"\W", top)[0])
        if key not in self._entered:
            self._entered.add(key)
            self._waiting.append((kind, path, placed))

    def _compare(self, path: str, field: str, body: dict, other_body: dict) -> Finding:
        seen, other = (observe(self._api.operation, self._on_wire(given)) for given in (body, other_body))
        if seen.error:
            return Finding(path, field, REFUSED, seen.error)
        if seen.dropped - other.dropped or any(_covers(name, f"{path}.{field}") for name in seen.dropped):
            return Finding(path, field, DROPPED)
        return Finding(path, field, SILENT if seen.read == other.read else OBEYED)

    def _on_wire(self, value: Any) -> Any:
        if not self._is_gemini:
            return value
        if isinstance(value, dict):
            return {to_camel(name) if "_" in name else name: self._on_wire(member) for name, member in value.items()}
        return [*map(self._on_wire, value)] if isinstance(value, list) else value


def _covers(dropped: str, path: str) -> bool:
    """Whether a name in the header is that of the field, or of something that holds it."""
    holder, _, kind = dropped.partition(".")
    if holder in ("tools", "context_management") and (f"({kind})" in path or f"tools[].{kind}." in path):
        return True
    plain = re.sub(r"\([^)]*\)|=.*|\[\]", "", path).lstrip(".") + "."
    return plain.startswith(re.sub(r"\[\d*\]", "", dropped) + ".")


@cache
def findings(api: str) -> list[Finding]:
    """Types that have the same tag give the same finding more than once."""
    return list({finding[:3]: finding for finding in _Walk(APIS[api]).findings()}.values())


def table_of(api: str) -> list[str]:
    """Returns a line for each object, with its fields by outcome."""
    objects: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for finding in findings(api):
        objects[finding.holder][finding.outcome][finding.field] = None
    return [
        f"{api} {holder or 'body'}" + "".join(f" | {kind}: {' '.join(found[kind])}" for kind in OUTCOMES if found[kind])
        for holder, found in objects.items()
    ]


if __name__ == "__main__":
    TABLE.write_text("".join(f"{line}\n" for api in APIS for line in table_of(api)))
