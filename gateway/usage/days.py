"""Usage is summed by the day in UTC. A day is written as `2027-06-30`, so that text order is time order."""

import re
from datetime import UTC, date, datetime, timedelta

DAY_S = 86400
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": DAY_S, "w": 7 * DAY_S}


def day_of(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()


def start_of(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def as_text(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M UTC")


def as_timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def read_duration(text: str) -> float | None:
    """Return the seconds in a text such as `12h` or `7d`, or None for any other."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip().lower())
    if found is None:
        return None
    return float(found[1]) * _UNITS_S[found[2]]


def read_moment(text: str, is_end: bool) -> float:
    """Read a date or a time, or raise ValueError.

    A date stands for its start, or with `is_end` for its end. A time with no zone is in UTC.
    """
    # An unescaped + in a URL arrives as a space.
    text = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", text.strip().upper())
    try:
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            start = start_of(date.fromisoformat(text))
            if is_end:
                return start + DAY_S
            return start
        moment = datetime.fromisoformat(text)
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=UTC)
        return moment.timestamp()
    except (ValueError, OverflowError):
        raise ValueError("it should be a date such as 2027-06-30, or a time such as 2027-06-30T18:00Z") from None


def period_around(moment: float, period: str) -> tuple[date, date]:
    """Return the first day of this `day`, `week` or `month`, and that of the next. A week starts on Monday."""
    today = datetime.fromtimestamp(moment, UTC).date()
    if period == "month":
        first = today.replace(day=1)
        in_next_month = first + timedelta(days=31)
        return first, in_next_month.replace(day=1)
    if period == "week":
        monday = today - timedelta(days=today.weekday())
        return monday, monday + timedelta(days=7)
    return today, today + timedelta(days=1)
