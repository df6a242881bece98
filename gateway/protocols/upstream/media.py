"""Images and PDFs that an upstream lacks, in a request that stays in its protocol."""

from collections.abc import Collection
from typing import Any

from gateway.conversation import INSTRUCTING_ROLES, Json
from gateway.errors import GatewayError, invalid
from gateway.protocols.common.notes import note
from gateway.protocols.upstream.draft import Draft
from gateway.sse.payloads import object_at, objects_at, text_at

_KINDS = {
    **dict.fromkeys(["image", "image_url", "input_image"], "image"),
    **dict.fromkeys(["document", "file", "input_file"], "pdf"),
}
_NOUNS = {"image": "an image", "pdf": "a file"}


def cannot_read(kind: str, param: str) -> GatewayError:
    return invalid(param, f"this model cannot read {_NOUNS[kind]}")


def without_media(draft: Draft, lacks: Collection[str], refused: Collection[str]) -> None:
    """One that the user has just sent is refused, and any other becomes a note.

    Of the kinds that the upstream has just `refused`, a new one stays, so that the client hears the upstream's reason.
    """
    name = "input" if "input" in draft.body else "messages"
    turns = draft.body.get(name)
    if not isinstance(turns, list):
        return
    newest = _newest(turns)

    def readable(holder: Any, param: str, is_new: bool) -> Any:
        if not isinstance(holder, dict):
            return holder
        kind = _kind_of(holder)
        if kind in lacks and is_new:
            raise cannot_read(kind, param)
        if kind in lacks or (kind in refused and not is_new):
            draft.changes.dropped.update([kind, param])
            return {"type": "input_text" if name == "input" else "text", "text": note(_NOUNS[kind])}
        for key in ("content", "output"):
            if isinstance(holder.get(key), list):
                parts = [readable(part, f"{param}.{key}[{place}]", is_new) for place, part in enumerate(holder[key])]
                holder = holder | {key: parts}
        return holder

    draft.put(name, [readable(turn, f"{name}[{place}]", place == newest) for place, turn in enumerate(turns)])


def _kind_of(part: Json) -> str:
    is_text = object_at(part, "source").get("type") in ("text", "content")
    return "" if is_text else _KINDS.get(text_at(part, "type"), "")


def _newest(turns: list[Any]) -> int | None:
    """Returns the place of the message that the user has just sent. One that brings a tool's result is an agent's."""
    places = [place for place, turn in enumerate(turns) if text_at(turn, "role") not in INSTRUCTING_ROLES]
    if not places or text_at(turns[places[-1]], "role") != "user" or _has_result(turns[places[-1]]):
        return None
    follows_result = len(places) > 1 and _has_result(turns[places[-2]])
    return None if follows_result else places[-1]


def _has_result(turn: Any) -> bool:
    has_block = any(block.get("type") == "tool_result" for block in objects_at(turn, "content"))
    return has_block or text_at(turn, "role") == "tool" or text_at(turn, "type").endswith("_call_output")
