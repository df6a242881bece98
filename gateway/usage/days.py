"""Usage is summed by the day in UTC. A day is written as `2027-06-30`, so that text order is time order."""

import re
from datetime import UTC, date, datetime, timedelta

DAY_S = 86400


def day_of(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()


def start_of(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def as_text(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d %H:%M UTC")


def read_moment(text: str, is_end: bool) -> float:
    """A date stands for its start, or for its end. A time with no zone is in UTC. Raises ValueError."""
    # An unescaped + in a URL arrives as a space.
    text = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", text.strip().upper())
    try:
        if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            return start_of(date.fromisoformat(text)) + DAY_S * is_end
        moment = datetime.fromisoformat(text)
        return moment.timestamp() if moment.tzinfo else moment.replace(tzinfo=UTC).timestamp()
    except (ValueError, OverflowError):
        raise ValueError("it should be a date such as 2027-06-30, or a time such as 2027-06-30T18:00Z") from None


def period_around(moment: float, period: str) -> tuple[date, date]:
    """The first day of this `day`, `week` or `month`, and of the next. A week starts on Monday."""
    today = datetime.fromtimestamp(moment, UTC).date()
    if period == "month":
        return (first := today.replace(day=1)), (first + timedelta(31)).replace(day=1)
    first = today - timedelta(today.weekday()) if period == "week" else today
    return first, first + timedelta(7 if period == "week" else 1)
