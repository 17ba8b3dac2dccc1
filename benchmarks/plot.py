"""Draws the headline table of a Markdown file: the benchmark's output, or docs/performance.md."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

#: A row of the table: the weight, M, and the ratio, which is in the fifth column.
_ROW = re.compile(r"\| (.+?), (\d+)x\d+x\d+[^|]*\|(?:[^|]*\|){3} (\d+\.\d+)")
_COLOURS = ("#b3d4ee", "#6baed6", "#2b7bba", "#0b4083")

Ratios = dict[str, dict[int, float]]


def read(markdown: str) -> Ratios:
    """Each weight's ratios, by the number of rows."""
    table = re.search(r"^\| headline \|.*\n\|-.*\n((?:\|.*\n?)+)", markdown, flags=re.M)
    if not table:
        raise ValueError("there is no headline table")
    ratios: Ratios = {}
    for line in table[1].splitlines():
        if not (row := _ROW.match(line)):
            raise ValueError(f"this row has no ratio: {line}")
        ratios.setdefault(row[1], {})[int(row[2])] = float(row[3])
    return ratios


def draw(ratios: Ratios, path: Path) -> None:
    """It has a white ground of its own, so that it reads the same on a dark page."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heights = sorted({m for found in ratios.values() for m in found})
    width = 0.84 / len(heights)
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "npumat", "font.size": 9}):
        figure = Figure(figsize=(7.2, 2.9), layout="constrained", facecolor="white")
        axes = figure.subplots()
        for i, (m, colour) in enumerate(zip(heights, _COLOURS, strict=False)):
            shift = (i - (len(heights) - 1) / 2) * width
            bars = {x + shift: found[m] for x, found in enumerate(ratios.values()) if m in found}
            label = "1 row" if m == 1 else f"{m} rows"
            drawn = axes.bar(list(bars), list(bars.values()), width, color=colour, label=label)
            ink = "black" if i < 2 else "white"
            axes.bar_label(drawn, fmt="%.2f", fontsize=7.5, padding=-11, color=ink)
        axes.axhline(1, color="#c0392b", linewidth=1, zorder=0)
        axes.text(-0.48, 1.02, "the quickest of ggml, ONNX Runtime and PyTorch", color="#c0392b")
        axes.set_xticks(range(len(ratios)), [name.replace(" in ", " in\n") for name in ratios])
        top = max(1, *(ratio for found in ratios.values() for ratio in found.values()))
        axes.set(xlim=(-0.5, len(ratios) - 0.5), ylim=(0, top + 0.15), yticks=[0, 0.5, 1])
        axes.set_ylabel("our time / theirs")
        axes.tick_params(axis="x", length=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title("npumat on a CPU, not an NPU: lower is quicker", weight="bold", loc="left")
        figure.legend(loc="outside lower center", ncols=len(heights), frameon=False)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("markdown", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    args = parser.parse_args(argv)
    try:
        draw(read(args.markdown.read_text(encoding="utf-8")), args.picture)
    except ImportError:
        parser.error("this needs matplotlib; install npumat's `plot` extra")
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
