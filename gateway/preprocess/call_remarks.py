"""Keeps the text beside an assistant's calls in the prompt, for a template that would drop it or move it.

The text goes where the model wrote it, just ahead of the call. The call's name carries a tag through the template,
by which that place is found.
"""

import re

from gateway.conversation import Json
from gateway.formats.calls import RemarkPlace
from gateway.preprocess.special_tokens import secret_digits

_TAG = secret_digits()
_ANY_TAG = re.compile(rf"{_TAG}(\d{{6}})")


def without_remarks(messages: list[Json]) -> tuple[list[Json], list[str]]:
    """Returns the messages for the template, and the texts that were taken out of them."""
    changed: list[Json] = []
    remarks: list[str] = []
    for message in messages:
        if message.get("tool_calls") and isinstance(message["content"], str) and message["content"].strip():
            first, *others = message["tool_calls"]
            name = f"{first['function']['name']}{_TAG}{len(remarks):06}"
            tagged = first | {"function": first["function"] | {"name": name}}
            remarks.append(message["content"].strip())
            message = message | {"content": "", "tool_calls": [tagged, *others]}
        changed.append(message)
    return changed, remarks


def with_remarks(prompt: str, remarks: list[str], place: RemarkPlace) -> str:
    pieces: list[str] = []
    done = 0
    placed: set[str] = set()
    for tag in _ANY_TAG.finditer(prompt):
        before = prompt[done : tag.start()]
        if tag[1] not in placed:  # a template may repeat the name beside the call's result
            placed.add(tag[1])
            earlier, opening, rest = before.rpartition(place.ahead_of)
            before = earlier + place.before + remarks[int(tag[1])] + place.after + opening + rest
        pieces.append(before)
        done = tag.end()
    return "".join([*pieces, prompt[done:]])
