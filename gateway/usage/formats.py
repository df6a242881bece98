"""A usage report as CSV, and as a table for a terminal."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from gateway.results import UsageReport
from gateway.usage.records import Sums

# Spreadsheets also start a cell at a semicolon, where that is their separator.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@＝＋－＠])""")


def as_csv(report: UsageReport) -> str:
    columns, text = [*report["by"], *Sums.__struct_fields__], io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row[name]) for name in columns] for row in report["rows"])
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").removesuffix(".")
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value


def as_table(report: UsageReport) -> str:
    by, rows, figures = report["by"], report["rows"], Sums.__struct_fields__
    if not rows:
        return "No usage is recorded for that time.\n"
    if by and len(rows) > 1:
        total = {name: sum(row[name] for row in rows) for name in figures}
        rows = [*rows, dict.fromkeys(by, " ") | {by[0]: "(total)"} | total]
    places = 2 if max(row["cost"] for row in rows) >= 100 else 6
    lines: list[Sequence[str]] = [[name.removesuffix("_tokens").upper() for name in [*by, *figures]]]
    for row in rows:
        numbers = [f"{row[name]:,.{places}f}" if name == "cost" else f"{row[name]:,}" for name in figures]
        lines.append([*(row[name] or "-" for name in by), *numbers])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [str.ljust] * len(by) + [str.rjust] * len(figures)
    return "".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, line, widths, strict=True)) + "\n"
        for line in lines
    )
