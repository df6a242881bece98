"""Claude caches a prompt only up to a `cache_control` mark. Its own protocol and Chat both put one on a part."""

from typing import Any

from gateway.protocols.upstream.draft import Draft
from gateway.sse.payloads import text_at

_PLACES = ["", "tools.*.", "system.*.", "messages.*.", "messages.*.content.*.", "messages.*.content.*.content.*."]
_MARK = {"cache_control": {"type": "ephemeral"}}


def cache_marks(draft: Draft) -> None:
    """At the end of the instructions, of the previous request and of this one, unless the client has set its own."""
    messages = draft.get("messages")
    if not isinstance(messages, list) or any(draft.has(f"{place}cache_control") for place in _PLACES):
        return
    roles = [text_at(message, "role") for message in messages]
    replies = [place for place, role in enumerate(roles) if role == "assistant"]
    first_turn = next((place for place, role in enumerate(roles) if role not in ("system", "developer")), 0)
    ends = {first_turn - 1, max(replies, default=0) - 1, len(messages) - 1}
    marked = [
        each | {"content": _marked(each["content"])} if place in ends and roles[place] and each.get("content") else each
        for place, each in enumerate(messages)
    ]
    draft.put("messages", marked)
    if system := draft.get("system"):
        draft.put("system", _marked(system))


def _marked(content: Any) -> Any:
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list) or not isinstance(last := parts[-1], dict):
        return content
    takes_mark = "thinking" not in text_at(last, "type") and last.get("text") != ""
    return [*parts[:-1], last | _MARK] if takes_mark else content
