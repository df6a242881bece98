"""What a usage report asks for."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from gateway.errors import invalid
from gateway.usage.days import DAY_S, read_moment
from gateway.usage.records import Group

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": DAY_S, "w": 7 * DAY_S}
_LAST_MOMENT = 2_000_000 * DAY_S  # which is before the year 9999


class Query(NamedTuple):
    by: tuple[str, ...] = ("key", "model")
    since: float = 0
    until: float = _LAST_MOMENT
    key: str | None = None  # None for all

    @classmethod
    def read(cls, given: Mapping[str, Any], now: float) -> Self:
        query = cls() if given.get("by") is None else cls(_groups(given["by"]))
        for name in ("since", "until"):
            if text := str(given.get(name) if given.get(name) is not None else "").strip():
                query = query._replace(**{name: min(max(_moment(name, text, now), 0), _LAST_MOMENT)})  # type: ignore[arg-type]
        if query.since > query.until:
            raise invalid("since", "it is later than `until`")
        return query

    def whole_days(self) -> tuple[float, float]:
        """The part of its time that daily sums cover. The two are equal if there is none."""
        start = min(math.ceil(self.since / DAY_S) * DAY_S, self.until)
        return start, max(self.until // DAY_S * DAY_S, start)

    def with_records_from(self, oldest: float) -> Self:
        """A day whose records have begun to expire can only be counted whole."""
        since, until = self.since // DAY_S * DAY_S, math.ceil(self.until / DAY_S) * DAY_S
        if self.since >= oldest:
            return self
        return self._replace(since=since, until=until if self.until // DAY_S * DAY_S < oldest else self.until)


def _groups(given: Any) -> tuple[str, ...]:
    words = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    names = tuple(dict.fromkeys(re.findall(r"[^,\s]+", words.lower())))
    if not {*names} <= {*Group._fields}:
        raise invalid("by", "it should have some of key, model, user and day, as in key,model")
    return names


def _moment(name: str, text: str, now: float) -> float:
    if age := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.lower()):
        moment = now - float(age[1]) * _UNITS_S[age[2]]
        return moment // DAY_S * DAY_S if age[2] in "dw" and age[1].isdecimal() else moment
    if re.fullmatch(r"0|\d{9,11}(\.\d+)?", text):
        return float(text)
    try:
        return read_moment(text, is_end=name == "until")
    except ValueError as error:
        raise invalid(name, f"{error}, an age such as 7d or 12h, or Unix seconds") from None
