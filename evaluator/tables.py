"""A run's figures as tables."""

from collections.abc import Iterator

from ..core.grading import FAILURES
from ..support.tables import Table
from .recovery import Recovery
from .statistics import Estimate
from .summary import Measures, Summary

TITLES = {"call": "Turns that should call", "no_call": "Turns that should not call"}
LEGEND = "Figures are percentages, with 95% intervals clustered by sample."


def percent(estimate: Estimate | None, interval: bool = True) -> str:
    if estimate is None:
        return ""
    value, low, high = (f"{100 * n:z.1f}" for n in (estimate.value, estimate.low, estimate.high))
    return f"{value} [{low}, {high}]" if interval else value


def words(key: str) -> str:
    return key.replace("_", " ")


def summary_text(summary: Summary) -> str:
    tables = (table for kind in summary.measures for table in summary_tables(summary, kind))
    skipped = ", ".join(f"{name} {rows:,}" for name, rows in summary.skipped.items())
    notes = [f"Rows left out of both sides, as a step could not apply: {skipped}."] if skipped else []
    return "\n\n".join([*map(str, tables), "\n".join([LEGEND, *notes, *summary.warnings()])])


def summary_tables(summary: Summary, kind: str) -> Iterator[Table]:
    overview, types, orders = (
        [each for each in summary.measures[kind] if each.level == level]
        for level in ("overview", "type", "order")
    )
    gap = [{"interface": "gap", "drop": percent(summary.gap[kind])}] if kind in summary.gap else []
    title = TITLES[kind]
    yield Table.of(title, [*({"interface": each.name} | _figures(each) for each in overview), *gap])
    if kind in summary.repair:
        records = (record for each in summary.repair[kind] for record in _recovery(each))
        yield Table.of(f"{title}: what repair did, which all other figures include", records)
    if len(types) > 1:
        yield Table.of(f"{title}, by type", ({"type": each.name} | _figures(each) for each in types))
    if orders and kind == "call":
        by_order: dict[str, dict[str, str]] = {}
        for each in orders:
            row = by_order.setdefault(each.name, {"type": each.name})
            row[words(str(each.order))] = percent(each.accuracy)
        yield Table.of(f"{title}: accuracy by the order of the tools", by_order.values())
    if any(each.tool_selection for each in overview):
        yield Table.of(f"{title}: how far they get", map(_stages, overview))
    if kind == "call" and any(each.failures for each in overview):
        yield Table.of(f"{title}: failures, in turns", map(_failures, overview))


def _figures(each: Measures) -> dict[str, str]:
    return {
        "turns": f"{each.turns:,}",
        "errors": f"{each.errors:,}" if each.errors else "",
        "unperturbed": percent(each.baseline, interval=False),
        "accuracy": percent(each.accuracy),
        "drop": percent(each.drop),
        "same tool": percent(each.same_tool, interval=False),
        "same arguments": percent(each.same_arguments, interval=False),
        "calls": percent(each.call_rate, interval=False),
        "twin mass": percent(each.twin_mass, interval=False),
        "KL (nats)": f"{max(0, each.kl.value):.3f}" if each.kl else "",
    }


def _recovery(each: Recovery) -> Iterator[dict[str, str]]:
    heading = {
        "interface": each.name,
        "invalid": f"{each.invalid:,}",
        "before": percent(each.before, interval=False),
    }
    for name, arm in (("repair", each.repair), ("plain retry", each.retry)):
        share = "" if arm.token_share is None else f" (+{100 * arm.token_share:.1f}%)"
        yield heading | {
            "with": name,
            "after": percent(arm.accuracy),
            "recovered": f"{arm.recovered:,}",
            "harmed": f"{arm.harmed:,}",
            "of the broken": percent(arm.recovery, interval=False),
            "extra requests": f"{arm.requests:,}",
            "extra tokens": "" if arm.tokens is None else f"{arm.tokens:,}{share}",
            "p against retry": f"{each.p_value:.2g}" if name == "repair" else "",
        }
        heading = dict.fromkeys(heading, "")


def _stages(each: Measures) -> dict[str, str]:
    return {
        "interface": each.name,
        "tool selection": percent(each.tool_selection),
        "parameter identification": percent(each.parameter_identification),
        "content filling": percent(each.accuracy),
    }


def _failures(each: Measures) -> dict[str, str]:
    counts = {words(name): f"{each.failures[name]:,}" if name in each.failures else "" for name in FAILURES}
    return {"interface": each.name} | counts
