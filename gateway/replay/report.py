"""This module sums a replay's comparisons up, and writes the result for a person to read."""

import statistics
from collections import Counter
from collections.abc import Sequence

from gateway.conversation import Json
from gateway.replay.agreement import Agreement
from gateway.replay.comparison import Comparison, Side
from gateway.usage.formats import aligned
from gateway.usage.records import printable

_WORST = 5


def report_of(model: str, comparisons: Sequence[Comparison]) -> Json:
    pairs = [(compared, compared.before, compared.after) for compared in comparisons]
    ran = [(compared, before, after) for compared, before, after in pairs if before and after]
    agreements = [compared.agreement for compared, _, _ in ran if compared.agreement]
    agreement = sum(agreements, Agreement())
    same_tools = [
        sorted(before.tools) == sorted(after.tools)
        for compared, before, after in ran
        if compared.has_tools and not (before.error or after.error)
    ]
    troubled = sorted((entry for entry in ran if _trouble_of(*entry)), key=lambda entry: _badness(*entry), reverse=True)
    return {
        "model": model,
        "requests": len(ran),
        "left_out": Counter(compared.remark for compared in comparisons if compared.after is None),
        "agreement": _rounded(agreement.overall),
        "text_agreement": _rounded(agreement.of_text),
        "tool_call_agreement": _rounded(agreement.of_calls),
        "scored_requests": len(agreements),
        "scored_tokens": agreement.tokens,
        "not_scored": Counter(compared.remark for compared, _, _ in ran if not compared.agreement),
        "new_errors": sum(bool(after.error and not before.error) for _, before, after in ran),
        "same_tools": _rounded(statistics.fmean(same_tools) if same_tools else None),
        "before": _totals([before for _, before, _ in ran]),
        "after": _totals([after for _, _, after in ran]),
        "worst": [_example(*entry) for entry in troubled[:_WORST]],
    }


def shortfall_of(report: Json, least: float) -> str | None:
    """Say why the model has not passed. A request that it fails may have no score, so those are counted too."""
    if report["agreement"] is None:
        return "No reply could be scored, so the agreement is not known."
    if report["agreement"] < least:
        return f"The agreement is {report['agreement']:.4f}, which is below {least:g}."
    if report["requests"] - report["new_errors"] < least * report["requests"]:
        return f"{report['new_errors']} of {report['requests']} requests fail that did not before."
    return None


def report_text(report: Json) -> str:
    text = f"Replayed {report['requests']} requests on {report['model']}.\n"
    text += "".join(f"Left out {count}: {reason}.\n" for reason, count in report["left_out"].items())
    if not report["requests"]:
        return text

    text += "\n"
    if report["agreement"] is not None:
        text += f"Agreement: {report['agreement']:.3f}, over {report['scored_tokens']:,} tokens"
        text += f" of {report['scored_requests']} replies\n"
        text += f"  in text: {_figure(report['text_agreement'], '.3f')}\n"
        text += f"  in tool calls: {_figure(report['tool_call_agreement'], '.3f')}\n"
    text += "".join(f"Not scored, {count}: {reason}.\n" for reason, count in report["not_scored"].items())
    if report["same_tools"] is not None:
        text += f"The same choice of tools: {report['same_tools']:.0%} of the requests that offer any\n"

    rows = {
        "Errors": ("errors", ","),
        "Tool calls": ("calls", ","),
        "Unusable calls": ("unusable_calls", ","),
        "Mean output tokens": ("mean_output_tokens", ",.0f"),
        "Median seconds": ("median_s", ".2f"),
        "Cost": ("cost", ".4f"),
    }
    lines = [["", "CAPTURED", "REPLAYED"]]
    for label, (name, style) in rows.items():
        lines.append([label, _figure(report["before"][name], style), _figure(report["after"][name], style)])
    text += "\n" + aligned(lines, name_columns=1)

    for example in report["worst"]:
        text += f"\n{example['id']}: {example['trouble']}\n"
        text += f"  captured: {printable(example['before'])}\n  replayed: {printable(example['after'])}\n"
    return text


def _totals(sides: list[Side]) -> Json:
    answered = [side for side in sides if not side.error]
    totals: Json = {
        "errors": len(sides) - len(answered),
        "calls": sum(len(side.tools) for side in sides),
        "unusable_calls": sum(side.unusable_calls for side in sides),
        "mean_output_tokens": None,
        "median_s": None,
        "cost": round(sum(side.cost for side in sides), 9),
    }
    if answered:
        totals["mean_output_tokens"] = _rounded(statistics.fmean(side.output_tokens for side in answered))
        totals["median_s"] = _rounded(statistics.median(side.total_s for side in answered))
    return totals


def _trouble_of(compared: Comparison, before: Side, after: Side) -> str | None:
    if after.error and not before.error:
        return f"it fails with {after.error}"
    if after.unusable_calls > before.unusable_calls:
        return "its call is unusable"
    if not before.error and sorted(before.tools) != sorted(after.tools):
        return f"it calls {', '.join(after.tools) or 'no tool'} in place of {', '.join(before.tools) or 'none'}"
    if round(_agreement_of(compared), 3) < 1:
        return f"agreement {_agreement_of(compared):.3f}"
    return None


def _badness(compared: Comparison, before: Side, after: Side) -> tuple[bool, bool, bool, float]:
    fails = bool(after.error and not before.error)
    has_other_tools = sorted(before.tools) != sorted(after.tools)
    return fails, after.unusable_calls > before.unusable_calls, has_other_tools, -_agreement_of(compared)


def _agreement_of(compared: Comparison) -> float:
    if compared.agreement is None or compared.agreement.overall is None:
        return 1
    return compared.agreement.overall


def _example(compared: Comparison, before: Side, after: Side) -> Json:
    trouble = _trouble_of(compared, before, after)
    return {"id": compared.id, "trouble": trouble, "before": before.excerpt, "after": after.excerpt}


def _rounded(value: float | None) -> float | None:
    if value is None:
        return None
    return round(value, 4)


def _figure(value: float | None, style: str) -> str:
    if value is None:
        return "-"
    return format(value, style)
