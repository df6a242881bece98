"""An agent resends its messages and tools in every turn. With this module, each of them is read only once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import orjson
from pydantic import BaseModel, WrapValidator

from gateway.memo import FEWEST_ITEMS, Memo, parsed_bytes
from gateway.protocols.common.dropped import leave_out, left_out_so_far
from gateway.protocols.common.unread import OTHER_CONTENT_FIELDS

Part = TypeVar("Part")
Result = TypeVar("Result")
Others = ParamSpec("Others")

_MAX_BYTES = 128 << 20
_OBJECTS_BYTES = 2000  # of one part, besides its JSON


class _KnownPart(NamedTuple):
    """This is a message or a tool that was read at one place of a request."""

    model: BaseModel
    # For each function that has read it further, this has the result and the names of what that left out.
    results: dict[object, tuple[Any, list[str]]]


_memo: Memo[_KnownPart] = Memo(_MAX_BYTES)


@dataclass(slots=True)
class _Recall:
    scope: Hashable
    parts: dict[int, _KnownPart] = field(default_factory=dict)  # the request's own, by the id of their model


_current: ContextVar[_Recall | None] = ContextVar("recall", default=None)


@contextmanager
def recalling(scope: Hashable) -> Iterator[None]:
    """Share what is read in this block with other requests of the same scope. Nothing may change what they give."""
    token = _current.set(_Recall(scope))
    try:
        yield
    finally:
        _current.reset(token)


def read_once(list_name: str) -> WrapValidator:
    """Return the annotation for a list of models whose items are remembered. Each list needs a name of its own."""
    return WrapValidator(partial(_validated, list_name))


def _validated(list_name: str, items: Any, validate: Callable[[Any], list[BaseModel]]) -> list[BaseModel]:
    recall = _current.get()
    if recall is None or not isinstance(items, list) or len(items) < FEWEST_ITEMS:
        return validate(items)

    given = list(items)
    new_keys = {}
    for place, item in enumerate(items):
        try:
            key = (recall.scope, list_name, place, orjson.dumps(item))
        except orjson.JSONEncodeError:  # an earlier validator has put a model into it
            continue
        part = _memo.get(key)
        if part is None:
            new_keys[place] = key
        else:
            given[place] = part.model
            recall.parts[id(part.model)] = part

    left_out = left_out_so_far()
    count_before = len(left_out)
    models = validate(given)
    if len(left_out) == count_before:  # or a later request would not be told
        _remember(recall, models, new_keys)
    return models


def _remember(recall: _Recall, models: list[BaseModel], keys: dict[int, tuple[Hashable, str, int, bytes]]) -> None:
    for place, key in keys.items():
        model = models[place]
        # What becomes of another protocol's content depends on the messages after it.
        if (model.__pydantic_extra__ or {}).keys().isdisjoint(OTHER_CONTENT_FIELDS):
            part = _KnownPart(model, {})
            recall.parts[id(model)] = part
            # orjson leaves spare room behind its result.
            exact_key = (*key[:-1], bytes(memoryview(key[-1])))
            _memo.put(exact_key, part, _OBJECTS_BYTES + parsed_bytes(key[-1]))


def recalled(
    read: Callable[Concatenate[Part, Others], Result], model: Part, *others: Others.args, **named: Others.kwargs
) -> Result:
    """Call `read`, unless an earlier request has.

    The other arguments must follow from the model and its place, and `read` may have no effect but `leave_out`.
    """
    recall = _current.get()
    part = None
    if recall:
        part = recall.parts.get(id(model))
    if part is None:
        return read(model, *others, **named)

    result: Result
    if read in part.results:
        result, names = part.results[read]
        for name in names:
            leave_out(name)
        return result

    left_out = left_out_so_far()
    count_before = len(left_out)
    result = read(model, *others, **named)
    part.results[read] = (result, left_out[count_before:])
    return result
