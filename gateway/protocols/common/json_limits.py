"""Bounds on JSON, checked first: the parser cannot be interrupted, and a value takes far more memory than its text."""

from collections.abc import Iterator
from itertools import accumulate

from gateway.errors import too_complex

MAX_DEPTH = 128
MAX_VALUES = 600_000  # twice the token ids that OpenAI takes in one embedding request
MAX_OBJECTS = 250_000  # strings, names of members, objects and arrays

_SLICE_BYTES = 256 << 10  # other threads run between two slices
_LONGEST_NAME = 1 << 17  # a value can be parsed in slices, and a name cannot
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},:'))
_STEPS = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)


def check_shape(data: bytes, what: str = "The body") -> None:
    if len(data) <= MAX_OBJECTS and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    depth = values = objects = 0
    for marks, strings in _outside_strings(data, what):
        brackets = marks.translate(None, b",:")
        values += marks.count(b",")
        objects += strings + len(brackets) // 2
        depths = list(accumulate(map(_STEPS.__getitem__, brackets), initial=depth))
        if max(depths) > MAX_DEPTH:
            raise too_complex(f"{what} is nested more than {MAX_DEPTH} deep.")
        if values > MAX_VALUES or objects > MAX_OBJECTS:
            raise too_complex(f"{what} has over {MAX_VALUES} values, or {MAX_OBJECTS} strings, objects and arrays.")
        depth = depths[-1]


def _outside_strings(data: bytes, what: str) -> Iterator[tuple[bytes, int]]:
    """For each slice, its brackets, commas and colons, and about how many strings it has."""
    in_string, escape, length = 0, b"", 0
    for start in range(0, len(data), _SLICE_BYTES):
        text = (escape + data[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        runs = text.replace(b'\\"', b"").translate(None, _NOT_MARKS).split(b'"')
        marks = b"".join(runs[in_string::2])
        if length >= _LONGEST_NAME and marks.startswith(b":"):
            raise too_complex(f"{what} has an object with a name of over {_LONGEST_NAME} bytes.")
        length = 0 if marks else length + len(text) * (in_string and len(runs) == 1)  # of the last string, at least
        yield marks, len(runs) // 2
        in_string = (in_string + len(runs) - 1) % 2
