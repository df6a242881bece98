"""These write a usage report as CSV, or as a table for a terminal."""

import csv
import io
import re
from collections.abc import Mapping
from typing import Any

from gateway.results import BudgetUse, UsageReport
from gateway.usage.days import as_text, day_of
from gateway.usage.records import Sums

_FIGURES = Sums.__struct_fields__
# This finds a cell that a spreadsheet would run as a formula. Some also start a cell at a semicolon.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@＝＋－＠])""")


def as_csv(report: UsageReport) -> str:
    columns = [*report["by"], *_FIGURES]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for row in report["rows"]:
        writer.writerow([_csv_cell(row[name]) for name in columns])
    return text.getvalue()


def as_table(report: UsageReport) -> str:
    text = _usage_table(report) + _period(report)
    if not report["budgets"]:
        return text
    return f"{text}\n{_budgets_table(report['budgets'])}"


def _period(report: UsageReport) -> str:
    """State the time, since an age in days begins at a midnight."""
    if report["since"] is None and report["until"] is None:
        return ""
    since = "the first record" if report["since"] is None else as_text(report["since"])
    until = "now" if report["until"] is None else as_text(report["until"])
    return f"\nThis is from {since} until {until}.\n"


def _budgets_table(uses: list[BudgetUse]) -> str:
    lines = [["BUDGET", "PER", "RENEWS", "LIMIT", "LEFT"]]
    for use in uses:
        holder = f"team {use['team']}"
        if use["key"]:
            holder = f"key {use['key']}"
        names = [holder, use["per"], day_of(use["renews_at"])]
        if use["tokens"] is not None:
            lines.append([*names, f"{use['tokens']:,} tokens", f"{use['left_tokens']:,} tokens"])
        if use["cost"] is not None:
            lines.append([*names, f"{use['cost']:,.6f}", f"{use['left_cost']:,.6f}"])
    return aligned(lines, name_columns=3)


def _usage_table(report: UsageReport) -> str:
    by = report["by"]
    rows = report["rows"]
    if not rows:
        return "No usage is recorded for that time.\n"
    if by and len(rows) > 1:
        rows = [*rows, _total_row(by, rows)]

    highest_cost = max(row["cost"] for row in rows)
    cost_places = 2 if highest_cost >= 100 else 6
    has_audio = any(row["audio_seconds"] for row in rows)
    figures = [name for name in _FIGURES if has_audio or name != "audio_seconds"]
    heading = [name.removesuffix("_tokens").upper() for name in [*by, *figures]]
    lines = [heading]
    for row in rows:
        lines.append(_table_cells(row, by, figures, cost_places))
    return aligned(lines, name_columns=len(by))


def _csv_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").removesuffix(".")
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", value)
    return value


def _total_row(by: list[str], rows: list[dict[str, Any]]) -> dict[str, Any]:
    total: dict[str, Any] = dict.fromkeys(by, " ")
    total[by[0]] = "(total)"
    for name in _FIGURES:
        total[name] = sum(row[name] for row in rows)
    return total


def _table_cells(row: Mapping[str, Any], by: list[str], figures: list[str], cost_places: int) -> list[str]:
    cells = [row[name] or "-" for name in by]
    for name in figures:
        if name == "cost":
            cells.append(f"{row[name]:,.{cost_places}f}")
        else:
            cells.append(f"{round(row[name]):,}")
    return cells


def aligned(lines: list[list[str]], name_columns: int) -> str:
    """Pad the names on the right, and the figures on the left."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = ""
    for line in lines:
        cells = []
        for column, cell in enumerate(line):
            if column < name_columns:
                cells.append(cell.ljust(widths[column]))
            else:
                cells.append(cell.rjust(widths[column]))
        text += "  ".join(cells).rstrip() + "\n"
    return text
