"""Seeded requests that make some fields as large as they can be. The fields come from each reader's own model."""

import copy
from functools import partial
from typing import Any, NamedTuple

import orjson

from gateway.openapi import openapi
from gateway.protocols import operations
from tests.support.pictures import picture, showing
from tests.support.replies import user
from tests.support.scripted import script

BODY_BYTES = 30 << 20
_SCHEMAS = openapi([])["components"]["schemas"]
# What a string begins with, and what it then repeats. One emoji makes Python keep four bytes for every character.
_TEXTS = [("", "a1 "), ("🦙", "a1 "), ("🦙", "a"), ("", "한"), ("", '\n"'), ("", " "), ("", "<|im_end|>"), ("", "AAAA")]
_SHARES = [1, 1, 1 / 4.1, 1 / 31, 1 / 200]  # of the most. A request just under a limit costs more than one far over it.
_MOST_ITEMS = [64, 2048, 16_000, 60_000, 240_000]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
_TOOL = {"name": "f", "description": "d", "parameters": _SCHEMA}


def _shown(protocol):
    (turn,) = next(each for each in showing(protocol, "Hi", picture("red")).values() if isinstance(each, list))
    return turn


_CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": "a", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "c", "content": "r"},
]
_ITEMS = [
    _CHAT[0],
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "t"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "r"},
]
_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "b"}}
_BLOCKS = [
    _CHAT[0],
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "t"}, _USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "r"}]},
]
_CONTENTS = [
    {"role": "user", "parts": [{"text": "Hi"}]},
    {"role": "model", "parts": [{"text": "a"}, {"functionCall": {"name": "f", "args": {"a": "b"}}}]},
    {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"a": "b"}}}]},
]
_SAMPLES = [
    ("chat", {"messages": _CHAT, "tools": [{"type": "function", "function": _TOOL}], "logprobs": True}),
    ("responses", {"input": _ITEMS, "tools": [_TOOL]}),
    ("anthropic", {"messages": _BLOCKS, "tools": [{"name": "f", "input_schema": _SCHEMA}], "max_tokens": 9}),
    ("gemini", {"contents": _CONTENTS, "tools": [{"functionDeclarations": [_TOOL]}]}),
    ("completions", {"prompt": ["Hi"], "echo": True}),
    ("infill", {"input_prefix": "a", "input_extra": [{"text": "b"}]}),
    ("embeddings", {"input": ["a"]}),
    ("rerank", {"query": "a", "documents": [{"text": "b"}]}),
    ("score", {"queries": "a", "documents": ["b"]}),
    ("classify", {"input": ["a"]}),
    ("embed_content", {"content": _CONTENTS[0]}),
    ("batch_embed_contents", {"requests": [{"content": _CONTENTS[0]}]}),
]
_PICTURED = {"chat": "messages", "responses": "input", "anthropic": "messages", "gemini": "contents"}


class Field(NamedTuple):
    path: tuple
    schema: dict
    value: Any  # a small one


class Growth(NamedTuple):
    field: Field
    share: float
    variant: int


class Request(NamedTuple):
    operation: Any
    sample: dict
    growths: tuple
    model: str
    stream: bool

    def __str__(self):
        grown = (f"{'.'.join(map(str, each.field.path))} {each.share:.2g} #{each.variant}" for each in self.growths)
        return f"{self.operation.name} to {self.model}{', streamed' * self.stream}: {' and '.join(grown)}"

    @property
    def path(self):
        routes = self.operation.routes
        fitting = (path for path in routes if routes[path].get("stream", self.stream) == self.stream)
        return next(fitting).replace("{model:path}", self.model)

    def body(self):
        body = copy.deepcopy(self.sample) | {"model": self.model, "stream": self.stream}
        for growth in sorted(self.growths, key=lambda each: -len(each.field.path)):  # so a list repeats a grown item
            *steps, name = growth.field.path
            holder = body
            for step, following in zip(steps, growth.field.path[1:], strict=True):
                if isinstance(holder, dict) and step not in holder:
                    holder[step] = [{}] if isinstance(following, int) else {}
                holder = holder[step]
            value = holder[name] if isinstance(holder, list) or name in holder else growth.field.value
            holder[name] = _grown(value, growth, int(growth.share * max(BODY_BYTES - len(orjson.dumps(body)), 0)))
        return orjson.dumps(body)


def samples():
    """Each operation that has a reader, with a legal request and all the fields that it could have."""
    named = {each.name: each for each in operations()}
    pictured = [(name, {key: [_shown(name)], "max_tokens": 9}) for name, key in _PICTURED.items()]
    for place, (name, sample) in enumerate([*_SAMPLES, *pictured]):
        schema = _SCHEMAS[named[name].request_model.__name__]
        fields = [*_fields((), schema, sample, set()), Field(("unknown",), {}, "a"), Field(("others",), {}, {})]
        if place >= len(_SAMPLES):
            fields = [each for each in fields if each.path[0] == _PICTURED[name] and _has(sample, each.path)]
        yield named[name], sample, fields


def growth_of(field, chance):
    return Growth(field, chance.choice(_SHARES), chance.randrange(len(_TEXTS)))


def _has(value, path):
    return not path or ((isinstance(value, list) or path[0] in value) and _has(value[path[0]], path[1:]))


def _resolved(schema):
    while "anyOf" in schema or "$ref" in schema:
        schema = schema["anyOf"][0] if "anyOf" in schema else _SCHEMAS[schema["$ref"].rpartition("/")[2]]
    return schema


def _small(schema):
    kind = schema.get("type")
    if kind == "array":
        return [_small(_resolved(schema.get("items", {})))]
    if kind == "object":
        return {name: _small(_resolved(schema["properties"][name])) for name in schema.get("required", ())}
    return schema.get("enum", [{"integer": 1, "number": 1, "boolean": True}.get(str(kind), "a")])[0]


def _fields(path, schema, value, expanded):
    """A model's field that the sample lacks is made up in its first place only. `expanded` has those."""
    if path:
        yield Field(path, schema, value)
    if isinstance(value, list):
        for place, item in enumerate(value):
            yield from _fields((*path, place), _resolved(schema.get("items", {})), item, expanded)
    elif isinstance(value, dict):
        known = schema.get("properties", {})
        for name in known | value:
            inner = _resolved(known.get(name, {}))
            if name in value:
                yield from _fields((*path, name), inner, value[name], expanded)
            elif (id(schema), name) not in expanded:
                expanded.add((id(schema), name))
                yield from _fields((*path, name), inner, _small(inner), expanded)


def _grown(value, growth, room):
    schema, variant = growth.field.schema, growth.variant
    if "enum" in schema:
        return schema["enum"][variant % len(schema["enum"])]
    if isinstance(value, bool):
        return True
    if isinstance(value, int | float):
        return min(int(schema.get("maximum", 10**5)), 10**5)
    if isinstance(value, str):
        start, repeated = _TEXTS[variant]
        if value.startswith("data:"):
            start = value.partition(",")[0] + ","
        return (start + repeated * (room // (len(orjson.dumps(repeated)) - 2)))[: schema.get("maxLength")]
    if isinstance(value, dict) and variant < 2:  # one long name
        return value | {_grown("", growth._replace(field=Field((), {}, "")), room): 1}
    item = (value[variant % len(value)] if value else "a") if isinstance(value, list) else [*value.values(), 1][0]
    count = schema.get("maxItems", schema.get("maxProperties", _MOST_ITEMS[variant % len(_MOST_ITEMS)]))
    numbers = range(min(count - len(value), room // (len(orjson.dumps(item)) + 16)))
    if isinstance(value, dict):
        return value | {str(number): item for number in numbers}
    return [*(_distinct(item, number) for number in numbers), *value]


def _distinct(item, number):
    """Tools must differ in their names, and equal texts would come from a cache."""
    if isinstance(item, dict):
        names = ("name", "function", "text", "content")
        return item | {name: _distinct(item[name], number) for name in names if name in item}
    return f"{number}{item}"[: max(len(item), 6)] if isinstance(item, str) else item


def known_requests():
    """Products of several fields, which a search seldom meets. Each is a path and a function for the body."""
    tools = [{"type": "function", "function": _TOOL | {"name": f"f{number}"}} for number in range(2048)]
    stops, dashes = ["-" * 1023 + chr(number + 48) for number in range(64)], script("-", repeat=3000, pace_s=0.001)
    fields = {
        "a short request": {"prompt": "a"},
        "30 MiB of text": {"prompt": "a1 " * (BODY_BYTES // 3)},
        "ten million arrays": {"prompt": "a", "unknown": [[]] * 10**7},
        "a million tokens, 4 choices": {"prompt": "a1 " * 500_000, "n": 4},
        "8 million spaces": {"messages": user(" " * 8_000_000 + "a")},
        "400,000 typed markers": {
            "messages": [{"role": "assistant", "content": "<|end_of_text|>" * 400_000}, *user("a")]
        },
        "1,024 choices with logprobs": {"prompt": ["a"] * 8, "n": 128, "logprobs": 20},
        "the most echoed logprobs": {"prompt": " a" * 12_000, "echo": True, "logprobs": 20},
        "the longest echo": {"prompt": " extraordinary" * 4600, "n": 128, "echo": True},
        "a long reply with logprobs": {
            "messages": user(script(" a", repeat=20_000, group=5)),
            "logprobs": True,
            "top_logprobs": 20,
        },
        "2,048 tools, 32 choices": {"messages": user("a"), "tools": tools, "n": 32},
        "500 tools, 128 choices": {"messages": user("a"), "tools": tools[:500], "n": 128},
        "64 long stop strings, 8 choices": {"prompt": dashes, "stop": stops, "n": 8, "max_tokens": 3000},
    }
    wide = "🦙" + "a" * (7 << 20)
    call = {"functionCall": {"name": "f", "args": {}}, "thoughtSignature": "AAAA" * (BODY_BYTES // 4 - 100)}
    blob = {"inlineData": {"mimeType": wide, "data": "AAAA"}}
    others = {
        "7 MiB of code to fill in": ("/infill", {"model": "scripted", "input_prefix": "", "prompt": wide}),
        "a relayed signature of 30 MiB": (
            "/v1beta/models/gemini:generateContent",
            {"contents": [{"role": "model", "parts": [call]}]},
        ),
        "a media type of 7 MiB": ("/v1beta/models/scripted-embed:embedContent", {"content": {"parts": [blob]}}),
    }
    for name, each in fields.items():
        others[name] = f"/v1/{'chat/' * ('messages' in each)}completions", each | {"model": "scripted"}
    return {name: (path, partial(orjson.dumps, body)) for name, (path, body) in others.items()}
