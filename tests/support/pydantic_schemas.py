"""The schemas that Pydantic generates for everyday types, each with values that it allows."""

import datetime as dt
import enum
import uuid
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, PositiveInt, SecretStr, create_model


class Colour(enum.Enum):
    RED = "red"
    QUOTED = 'a "b"'


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = []


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    a: int


def _field(kind, **limits):
    return Annotated[kind, Field(**limits)]


_TYPES = {
    "str": (str, ["", 'a "b"\n\\ 🦙']),
    "int": (int, [0, -12]),
    "float": (float, [-0.5, 3]),
    "bool": (bool, [True]),
    "optional": (str | None, [None, "a"]),
    "union": (int | list[str], [1, ["a", "b"]]),
    "any": (Any, [None, {"a": [1, 2]}]),
    "literal": (Literal["a", 1, None], ["a", 1, None]),
    "enum": (Colour, ["red", 'a "b"']),
    "positive": (PositiveInt, [1, 10**9]),
    "range": (_field(int, ge=-5, lt=17), [-5, 16]),
    "float range": (_field(float, gt=0, le=1), [0.001, 1]),
    "multiple": (_field(int, multiple_of=5, ge=-20, le=100), [-15, 0, 95]),
    "cents": (_field(float, multiple_of=0.25, ge=0), [0.75, 12]),
    "length": (_field(str, min_length=2, max_length=5), ["ab", '"\n🦙\\e']),
    "search": (_field(str, pattern=r"\S"), ["two words", ' "a" ']),
    "prefix": (_field(str, pattern="^https://"), ["https://a.example/b"]),
    "pattern and length": (_field(str, pattern=r"^[a-z]+(-\d+)?$", max_length=6), ["ab-12", "abcdef"]),
    "url": (HttpUrl, ["https://a.example/b?c=d#e"]),
    "uuid": (uuid.UUID, [str(uuid.UUID(int=7))]),
    "date": (dt.date, ["2024-02-29"]),
    "datetime": (dt.datetime, ["2026-01-31T23:59:00Z"]),
    "time": (dt.time, ["08:30:00Z"]),
    "duration": (dt.timedelta, ["P1DT2H"]),
    "ipv4": (IPv4Address, ["10.0.0.1"]),
    "ipv6": (IPv6Address, ["::1"]),
    "decimal": (Decimal, [1.5, "-1.50"]),
    "path": (Path, ["/a b"]),
    "secret": (SecretStr, ["a"]),
    "bytes": (bytes, ["a"]),
    "list": (_field(list[int], min_length=1, max_length=3), [[1], [1, 2, 3]]),
    "tuple": (tuple[int, str], [[1, "a"]]),
    "set": (set[str], [["a", "b"]]),
    "dict": (dict[str, int], [{}, {"a b": 1, "c": 2}]),
    "dict of anything": (dict[str, Any], [{"a": [1, {"b": None}]}]),
    "dict by literal": (dict[Literal["a", "b"], int], [{"b": 1}]),
    "dict by pattern": (dict[_field(str, pattern="^x"), int], [{"xy": 1}]),
    "model": (Cat, [{"kind": "cat"}, {"kind": "cat", "lives": 1}]),
    "recursive": (Dog, [{"kind": "dog", "pups": [{"kind": "dog"}]}]),
    "tagged union": (_field(Cat | Dog, discriminator="kind"), [{"kind": "cat"}, {"kind": "dog", "pups": []}]),
    "extra fields": (Open, [{"a": 1, "b": "c"}]),
}
PYDANTIC = {
    name: (create_model("Answer", value=kind).model_json_schema(), [{"value": each} for each in values])
    for name, (kind, values) in _TYPES.items()
}
