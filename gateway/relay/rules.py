"""Applies a provider's rules to a request."""

from collections.abc import Iterable, Iterator
from typing import Any

from gateway.errors import unsupported
from gateway.preprocess.effort import EFFORTS, nearest_effort
from gateway.preprocess.history import Abilities
from gateway.protocols.upstream.draft import Draft
from gateway.providers.table import Conditions, Rule, Settings, table
from gateway.relay.formats import relay_format


class Rules:
    """Those for one operation of one model."""

    def __init__(self, provider: str | None, operation: str, model: str) -> None:
        self._format = relay_format(operation)
        self.settings = table().settings.get(operation, Settings())
        rows = table().rules if self._format.write_request else []
        self._rows = [each for each in rows if each.is_for(provider, operation, model)]
        self.lacks: set[str] = {kind for each in self._rows for kind in each.lacks}

    def apply(self, draft: Draft, refuses: bool) -> None:
        """Unless it `refuses`, the provider gets a setting that it cannot honour, and answers for itself."""
        for rule in self._rows:
            if all(self._met(rule.when, draft)) and not any(self._met(rule.unless, draft)):
                for path in self._paths(rule.refuse) if refuses else ():
                    if draft.get(path) and not draft.is_patched(path):
                        raise unsupported(path, "This model's provider does not take it.")
                self._change(rule, draft)

    def _change(self, rule: Rule, draft: Draft) -> None:
        for path in self._paths(rule.drop):
            draft.drop(path)
        for old, new in rule.rename.items():
            if draft.has(old) and not (draft.is_patched(old) or draft.is_patched(new)):
                draft.put(new, draft.get(new if draft.has(new) else old))
                draft.put(old, None)
        for name, levels in rule.levels.items():
            for path, word in self._present(name, draft):
                if isinstance(word, str) and word.lower() in EFFORTS:
                    level = nearest_effort(word.lower(), levels)
                    draft.change(path, level.upper() if word.isupper() else level)
        for name, (least, most) in rule.range.items():
            for path, number in self._present(name, draft):
                if isinstance(number, int | float):
                    number = number if least is None else max(number, least)
                    draft.change(path, number if most is None else min(number, most))
        for path, value in rule.set.items():
            draft.change(path, value)
        if rule.history and self._format.reshape:
            self._format.reshape(draft, Abilities(**rule.history))
        for name in rule.rewrite:
            if rewrite := self._format.rewrites.get(name):
                rewrite(draft)

    def _paths(self, names: Iterable[str]) -> list[str]:
        return [path for name in names for path in self.settings.names.get(name, [name])]

    def _present(self, name: str, draft: Draft) -> list[tuple[str, Any]]:
        return [(path, value) for path in self._paths([name]) if (value := draft.get(path)) not in (None, [])]

    def _met(self, conditions: Conditions, draft: Draft) -> Iterator[bool]:
        for name, wanted in conditions.items():
            values = [value for _, value in self._present(name, draft)]
            yield bool(values) == wanted if isinstance(wanted, bool) else any(each in wanted for each in values)
