"""SageMaker's `/invocations`, which takes the body of any other route."""

from gateway.conversation import Json, Task
from gateway.errors import invalid

_BY_FIELD = {"messages": "chat", "prompt": "completions", "query": "rerank"} | dict.fromkeys(
    ["queries", "text_1", "data_1"], "score"
)


def operation_for(body: Json, task: Task | None) -> str:
    """`task` is that of the model that the body names, if it is local."""
    if "input" in body:
        return {"generate": "responses", "rerank": "classify"}.get(task or "", "embeddings")
    for name in filter(body.__contains__, _BY_FIELD):
        return _BY_FIELD[name]
    raise invalid("body", f"it needs one of the fields input, {', '.join(_BY_FIELD)}")
