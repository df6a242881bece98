"""A request's thinking switch and effort, in the terms that one template reads."""

from collections.abc import Callable, Iterable
from functools import cached_property

from msgspec.structs import replace

from gateway.conversation import INSTRUCTING_ROLES, Json, Message

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_EFFORT = "reasoning_effort"
_NO_THINK = "/no_think"
_QUESTION = Message("user", "probetext")
THINKING_ON: Json = {"enable_thinking": True, "thinking": True}
THINKING_OFF: Json = {"enable_thinking": False, "thinking": False}


def nearest_effort(word: str, levels: Iterable[str]) -> str:
    """Of two that are equally near, a word below `high` gets the lower, and any other the higher."""
    place = EFFORTS.index(word)
    aim = place + (0.1 if place >= EFFORTS.index("high") else -0.1)
    return min(levels, key=lambda level: abs(EFFORTS.index(level) - aim))


class ThinkingControls:
    def __init__(self, source: str, render: Callable[[list[Message], Json], str], efforts: tuple[str, ...]) -> None:
        """`render` gives "" for what the template refuses. `efforts` are its levels, if the source cannot show them."""
        self._source = source
        self._render = render
        self._levels = {word: {_EFFORT: word} for word in efforts} or self._find_levels()
        self._has_modes = "thinking_mode" in source and self._quotes("disabled")
        self._has_switch = self._has_modes or self._prompt(THINKING_ON) != self._prompt(THINKING_OFF)
        self._obeys_no_think = _NO_THINK in source and not self._has_switch

    @cached_property
    def has_effect(self) -> bool:
        """Whether a request can make the model think more or less."""
        shows_effort = self._prompt(THINKING_ON | {_EFFORT: "probeeffort"}) != self._prompt(THINKING_ON)
        return bool(self._levels) or self._has_switch or self._obeys_no_think or shows_effort

    def variables(self, given: Json) -> Json:
        """The template's variables, with the effort moved to the nearest level that it has."""
        thinks, effort = given.get("enable_thinking"), given.get(_EFFORT)
        if self._has_modes and isinstance(thinks, bool):
            given = {"thinking_mode": "enabled" if thinks else "disabled"} | given
        if effort is None and thinks is False and ("none" in self._levels or not self._has_switch):
            effort = "none"
        if not self._levels or not isinstance(effort, str):
            return given
        others = {name: value for name, value in given.items() if name != _EFFORT}
        if effort.lower() in EFFORTS:
            return self._levels[nearest_effort(effort.lower(), self._levels)] | others
        return given if self._quotes(effort) else others

    def messages(self, messages: list[Message], given: Json) -> list[Message]:
        """Some of Nemotron's templates have no variable, and look for a word in the system prompt."""
        if not self._obeys_no_think or given.get("enable_thinking") is not False:
            return messages
        if messages and messages[0].role in INSTRUCTING_ROLES:
            return [replace(messages[0], text=f"{messages[0].text} {_NO_THINK}"), *messages[1:]]
        return [Message("system", _NO_THINK), *messages]

    def _find_levels(self) -> dict[str, Json]:
        if "probeeffort" in self._prompt(THINKING_ON | {_EFFORT: "probeeffort"}).lower():
            return {}  # it shows any word to the model
        levels: dict[str, Json] = {
            word: {f"{word}_effort": True} for word in EFFORTS if f"{word}_effort" in self._source
        }
        if _EFFORT in self._source:
            levels |= {word: {_EFFORT: word} for word in EFFORTS if self._quotes(word)}
        prompts = {word: prompt for word in levels if (prompt := self._prompt(THINKING_ON | levels[word]))}
        levels = {word: levels[word] for word in prompts}
        has_unnamed_default = levels and self._prompt(THINKING_ON) not in prompts.values()
        if has_unnamed_default and not {"low", "high"} <= levels.keys():
            levels.setdefault("high" if "medium" in levels else "medium", {})
        return levels

    def _prompt(self, variables: Json) -> str:
        return self._render([_QUESTION], variables)

    def _quotes(self, word: str) -> bool:
        return f"'{word}'" in self._source or f'"{word}"' in self._source
