"""Fails a reply whose finished JSON breaks its schema."""

from gateway.conversation import ReplyPlan
from gateway.errors import Blame, GatewayError
from gateway.events import Arguments, CallStart, Event, Finish, Text
from gateway.schemas.validation import violation


class SchemaCheck:
    """One choice's. A reply that is cut off already says so."""

    def __init__(self, plan: ReplyPlan) -> None:
        self._plan = plan
        self._text: list[str] = []
        self._calls: list[tuple[CallStart, list[str]]] = []
        self._is_echo = bool(plan.echoes)  # the first text is the prompt

    def take(self, event: Event) -> None:
        match event:
            case Text() if self._is_echo:
                self._is_echo = False
            case Text():
                self._text.append(event.text)
            case CallStart():
                self._calls.append((event, []))
            case Arguments():
                self._calls[-1][1].append(event.text)
            case Finish(reason="stop" | "tool_calls"):
                self._check(event)

    def _check(self, finish: Finish) -> None:
        for call, pieces in self._calls:
            schema = self._plan.call_schemas.get((call.namespace, call.name))
            if schema and (problem := violation("".join(pieces), schema)):
                raise _failure(f"The model's call of '{call.name}' does not keep to its schema: {problem}.")
        if self._plan.schema and not self._calls and (problem := violation("".join(self._text), self._plan.schema)):
            cause = " A stop string ended it." if finish.stop_string else ""
            raise _failure(f"The model's reply does not keep to its schema: {problem}.{cause}")


def _failure(message: str) -> GatewayError:
    return GatewayError(message, 500, "schema_violation", blame=Blame.OUTPUT)
