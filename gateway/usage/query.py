"""A query is what a usage report asks for."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from gateway.errors import invalid
from gateway.usage.days import DAY_S, read_duration, read_moment
from gateway.usage.records import printable

_GROUPS = ("key", "team", "model", "user", "day")
_LAST_MOMENT = 2_000_000 * DAY_S  # which is before the year 9999


class Query(NamedTuple):
    """This names the groups to sum by, the span of time in Unix seconds, and whose usage to count."""

    by: tuple[str, ...] = ("key", "model")
    since: float = 0
    until: float = _LAST_MOMENT
    key: str | None = None  # a key's id, or None for all
    team: str | None = None

    @classmethod
    def read(cls, given: Mapping[str, Any], now: float, widens_days: bool = True) -> Self:
        """Read a query from a request's parameters. With `widens_days`, an age in days goes back to a midnight."""
        default = cls()
        by = default.by
        if given.get("by") is not None:
            by = _read_groups(given["by"])
        since = _read_bound(given, "since", default.since, now, widens_days)
        until = _read_bound(given, "until", default.until, now, widens_days)
        if since > until:
            raise invalid("since", "it is later than `until`")
        team = printable(str(given.get("team") or "").strip())
        return cls(by, since, until, team=team or None)

    @property
    def end(self) -> float | None:
        """Return `until`, or None if it goes on until now."""
        if self.until == _LAST_MOMENT:
            return None
        return self.until

    def whole_days(self) -> tuple[float, float]:
        """Return the start and end of the part of its time that daily sums cover. They are equal if there is none."""
        start = min(_midnight_after(self.since), self.until)
        end = max(_midnight_before(self.until), start)
        return start, end

    def with_records_from(self, oldest: float) -> Self:
        """Widen the query to whole days wherever the records have begun to expire, since only sums are left there."""
        if self.since >= oldest:
            return self
        until = self.until
        if _midnight_before(until) < oldest:
            until = _midnight_after(until)
        return self._replace(since=_midnight_before(self.since), until=until)


def _midnight_before(moment: float) -> float:
    return moment // DAY_S * DAY_S


def _midnight_after(moment: float) -> float:
    return math.ceil(moment / DAY_S) * DAY_S


def _read_groups(given: Any) -> tuple[str, ...]:
    """Read a list of names, or names with commas between them. A name that is repeated counts once."""
    text = str(given)
    if isinstance(given, list | tuple):
        text = ",".join(map(str, given))
    words = re.findall(r"[^,\s]+", text.lower())
    if not set(words) <= set(_GROUPS):
        raise invalid("by", "it should have some of key, team, model, user and day, as in key,model")
    return tuple(dict.fromkeys(words))


def _read_bound(given: Mapping[str, Any], name: str, default: float, now: float, widens_days: bool) -> float:
    value = given.get(name)
    if value is None:
        return default
    text = str(value).strip()
    if not text:
        return default
    moment = _read_moment(name, text, now, widens_days)
    return min(max(moment, 0), _LAST_MOMENT)


def _read_moment(name: str, text: str, now: float, widens_days: bool) -> float:
    """Read an age, Unix seconds, a date or a time."""
    age_s = read_duration(text)
    if age_s is not None:
        moment = now - age_s
        is_whole_days = text.lower().endswith(("d", "w")) and "." not in text
        if is_whole_days and widens_days:
            return _midnight_before(moment)
        return moment

    if re.fullmatch(r"0|\d{9,11}(\.\d+)?", text):
        return float(text)
    try:
        return read_moment(text, is_end=name == "until")
    except ValueError as error:
        raise invalid(name, f"{error}, an age such as 7d or 12h, or Unix seconds") from None
