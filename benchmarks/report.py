"""Lays out a run's figures as Markdown."""

from __future__ import annotations

from typing import Any

COLUMNS = ("npumat", "Against", "Theirs", "Ratio", "Target")
#: Each error is given without outliers, then with them. The cores are ours, then theirs.
PRODUCT_COLUMNS = (*COLUMNS, "Our error", "Their error", "Of the limit", "Cores busy")


def markdown(report: dict[str, Any]) -> str:
    lines = [", ".join(f"{name}: {value}" for name, value in report["machine"].items())]
    if samples := report["limits"]:
        read, floats, ints = (_span(samples, name) for name in ("read", "float32", "int8"))
        lines.append(
            f"limits, sampled between rows: reads {read} GB/s; "
            f"G multiply-adds a second: {floats} in float32, {ints} in int8"
        )
    for table in dict.fromkeys(row["table"] for row in report["rows"]):
        rows = [row for row in report["rows"] if row["table"] == table]
        columns = PRODUCT_COLUMNS if any(row.get("work") for row in rows) else COLUMNS
        lines += ["", f"| {' | '.join([table, *columns])} |", "|---" * (1 + len(columns)) + "|"]
        for row in rows:
            found = _cells(row)
            cells = [row["name"] + _notes(row), *(found.get(column, "") for column in columns)]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        if table == report.get("headline", {}).get("table"):
            lines += ["", _verdict(report["headline"])]
    return "\n".join(lines)


def _span(samples: list[dict[str, float]], name: str) -> str:
    rates = [each[name] / 1e9 for each in samples]
    return f"{min(rates):.0f} to {max(rates):.0f}"


def _verdict(summary: dict[str, Any]) -> str:
    mean, target, gaps = summary["mean"], summary["target"], "; ".join(summary["gaps"])
    if mean is None:
        return f"There is no headline: {gaps}."
    figure = (
        f"The geometric mean of these {summary['of']} ratios, each npumat's time for a product "
        f"over that of its quickest peer, is {mean:.2f}."
    )
    if gaps:
        return f"{figure} This is NOT the headline: {gaps}."
    return f"{figure} The target of {target:g} is {'met' if mean <= target else 'missed'}."


def _notes(row: dict[str, Any]) -> str:
    return "".join(f"; {name}: {value}" for name, value in row.get("notes", {}).items())


def _cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {"Target": f"{row['target']:g}"}
    if "skipped" in row:
        return cells | {"Against": f"skipped: {row['skipped']}"}
    ratio, peer = row["ratio"], row["peer"]
    digits = ".2g" if 0 < ratio < 0.01 else ".2f"
    cells["Ratio"] = f"{ratio:{digits}}" + ("" if ratio <= row["target"] else " (missed)")
    ours, theirs = (f"{_rounded(x)} {row['unit']}" for x in (row["ours"], row["peers"][peer]))
    cells |= {"npumat": ours, "Against": peer, "Theirs": theirs}
    if row.get("work"):
        for column, name in (("Our error", "npumat"), ("Their error", peer)):
            cells[column] = ", ".join(map(_error, row["errors"][name]))
        cells["Cores busy"] = ", ".join(f"{row['cores'][name]:.1f}" for name in ("npumat", peer))
    if "share" in row:
        cells["Of the limit"] = f"{row['share']:.0%} of {row['limit']}"
    return cells


def _rounded(x: float) -> str:
    return f"{x:.3g}" if x < 100 else f"{x:.0f}"


def _error(x: float) -> str:
    return "0" if x == 0 else f"{100 * x:.2g}%" if x >= 1e-4 else f"{x:.0e}"
