"""Draws the speed-up over cuDNN, from the file that `python -m benchmarks --json` writes."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

PEER = "cuDNN"
MODES = {"forward": "Forward", "train": "Train (forward and backward)"}
FASTER, SLOWER = "#2a6fb0", "#d9701e"  # told apart with any colour vision

Speedups = dict[str, dict[str, float]]


def speedups(report: dict[str, Any]) -> Speedups:
    """By case, then by mode."""
    cases: Speedups = {}
    for row in report["rows"]:
        case, _, mode = row["name"].rpartition(", ")
        if row["peer_name"] == PEER and mode in MODES:
            if not row.get("agrees", True):
                raise ValueError(f"{row['name']} gave a wrong result, so its time means nothing")
            cases.setdefault(case, {})[mode] = row["speedup"]
    return cases


def _draw_bars(axes: Axes, cases: Speedups, mode: str) -> None:
    for place, modes in enumerate(cases.values()):
        if mode not in modes:
            continue
        speedup = modes[mode]
        # A narrow loss is never rounded up to a tie.
        shown, colour = (speedup, FASTER) if speedup >= 1 else (min(speedup, 0.99), SLOWER)
        axes.barh(place, speedup, height=0.68, color=colour)
        # Beyond the line, which would otherwise strike through the labels of losses.
        axes.annotate(
            f"{shown:.2f}x",
            (max(speedup, 1), place),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            fontsize=9,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_title(MODES[mode], loc="left", fontsize=11)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", length=0)
    for side in ("top", "right", "left"):
        axes.spines[side].set_visible(False)


def draw(cases: Speedups, card: str) -> Figure:
    figure = Figure(figsize=(10, 1.6 + 0.3 * len(cases)), layout="constrained")
    panels = figure.subplots(1, len(MODES), sharex=True, sharey=True)
    for axes, mode in zip(panels, MODES, strict=True):
        _draw_bars(axes, cases, mode)
    widest = max(1, *(speedup for modes in cases.values() for speedup in modes.values()))
    panels[0].set(xlim=(0, 1.15 * widest), ylim=(len(cases) - 0.4, -0.6))
    panels[0].set_yticks(range(len(cases)), list(cases))
    figure.suptitle(f"Attention: speed-up over {PEER} on {card}", fontweight="bold")
    figure.legend(
        [Patch(color=FASTER), Patch(color=SLOWER)],
        [f"faster than {PEER}", f"slower than {PEER}"],
        title="Kernel time. Shapes are [batch, length, heads, head size].",
        loc="outside lower center",
        ncols=2,
        frameon=False,
    )
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("figure", type=Path, help="a .svg or .png file to write")
    arguments = parser.parse_args(argv)
    if arguments.figure.suffix not in (".svg", ".png"):
        parser.error(f"the figure must be a .svg or .png file, got {arguments.figure}")
    try:
        report = json.loads(arguments.results.read_text())
        cases, card = speedups(report), report["card"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"can't draw {arguments.results}: {error!r}")
    if not cases:
        parser.error(f"{arguments.results} has no row whose peer is {PEER}")
    # With no random ids and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "jax_fused"}):
        draw(cases, card).savefig(arguments.figure, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
