"""Claude refuses a history in which two calls have one id. Some other models give each turn's call the same."""

from collections import defaultdict, deque
from collections.abc import Callable

from gateway.conversation import Json
from gateway.protocols.upstream.request import with_each
from gateway.sse.payloads import text_at


def with_unique_call_ids(body: Json, spelling: Callable[[str], str] = str) -> Json:
    """A new id depends only on the calls before it, so a longer history keeps its start, and its cache."""
    used: set[str] = set()
    repeats: defaultdict[str, int] = defaultdict(int)
    unanswered: defaultdict[str, deque[str]] = defaultdict(deque)  # the new ids, by the old

    def block_with_id(block: Json) -> Json:
        if block.get("type") == "tool_use":
            given = text_at(block, "id")
            id = spelling(given)
            while id in used:
                repeats[given] += 1
                id = f"{spelling(given)}_{repeats[given]}"
            used.add(id)
            unanswered[given].append(id)
            return block | {"id": id}
        if block.get("type") == "tool_result":
            given = text_at(block, "tool_use_id")
            return block | {"tool_use_id": unanswered[given].popleft() if unanswered[given] else spelling(given)}
        return block

    role = None

    def message_with_ids(message: Json) -> Json:
        nonlocal role
        if message.get("role") == "assistant" and role != "assistant":
            unanswered.clear()  # a result answers a call of the turn just before it
        role = message.get("role")
        return with_each(message, "content", block_with_id)

    return with_each(body, "messages", message_with_ids)
