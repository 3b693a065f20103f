"""Draws the speed-up over a peer, from the file that `python -m benchmarks --json` writes."""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullLocator

PEER = "cuDNN"
MODES = {"forward": "Forward", "train": "Train (forward and backward)"}
FASTER, SLOWER = "#2a6fb0", "#d9701e"  # told apart with any colour vision


class Bar(NamedTuple):
    speedup: float | None  # None where the case failed
    note: str


Speedups = dict[str, dict[str, Bar]]


def speedups(report: dict[str, Any], peer: str = PEER) -> Speedups:
    """By case, then by mode."""
    cases: Speedups = {}
    for row in report["rows"]:
        case, _, mode = row["name"].rpartition(", ")
        if row["peer_name"] == peer and mode in MODES:
            if not row.get("agrees", True):
                raise ValueError(f"{row['name']} gave a wrong result, so its time means nothing")
            speedup = None if row.get("error") else row["speedup"]
            cases.setdefault(case, {})[mode] = Bar(speedup, row.get("note", ""))
    return cases


def _draw_bars(axes: Axes, cases: Speedups, mode: str, marks: dict[str, str]) -> None:
    for place, modes in enumerate(cases.values()):
        if mode not in modes:
            continue
        speedup, note = modes[mode]
        label = "no time"
        if speedup is not None:
            # A narrow loss is never rounded up to a tie.
            shown, colour = (speedup, FASTER) if speedup >= 1 else (min(speedup, 0.99), SLOWER)
            axes.barh(place, speedup - 1, left=1, height=0.68, color=colour)
            label = f"{shown:.2f}x{marks.get(note, '')}"
        axes.annotate(
            label,
            (max(speedup or 1, 1), place),
            xytext=(4, 0),
            textcoords="offset points",
            va="center",
            fontsize=9,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_title(MODES[mode], loc="left", fontsize=11)
    # On a log axis a loss is as long as a win by the same factor, and no large win dwarfs it.
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(base=2))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", length=0)
    for side in ("top", "right", "left"):
        axes.spines[side].set_visible(False)


def draw(cases: Speedups, card: str, peer: str = PEER) -> Figure:
    bars = [bar for modes in cases.values() for bar in modes.values()]
    notes = dict.fromkeys(bar.note for bar in bars if bar.note)
    marks = {note: "*" * number for number, note in enumerate(notes, 1)}
    figure = Figure(figsize=(11, 1.6 + 0.3 * (len(cases) + len(notes))), layout="constrained")
    panels = figure.subplots(1, len(MODES), sharex=True, sharey=True)
    for axes, mode in zip(panels, MODES, strict=True):
        _draw_bars(axes, cases, mode, marks)
    values = [bar.speedup for bar in bars if bar.speedup]
    low, high = min([0.5, *values]), max([2, *values])
    # The right margin holds the longest bar's label.
    panels[0].set(xlim=(low, high * (high / low) ** 0.2), ylim=(len(cases) - 0.4, -0.6))
    panels[0].set_yticks(range(len(cases)), list(cases))
    figure.suptitle(f"Attention: speed-up over {peer} on {card}", fontweight="bold")
    lines = ["Kernel time, on a log axis. Shapes are [batch, length, heads, head size]."]
    lines += [textwrap.fill(f"{mark} {note}", 130) for note, mark in marks.items()]
    figure.legend(
        [Patch(color=FASTER), Patch(color=SLOWER)],
        [f"faster than {peer}", f"slower than {peer}"],
        title="\n".join(lines),
        loc="outside lower center",
        ncols=2,
        frameon=False,
    )
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("figure", type=Path, help="a .svg or .png file to write")
    parser.add_argument("--peer", default=PEER, help="whose rows to draw (default: %(default)s)")
    arguments = parser.parse_args(argv)
    if arguments.figure.suffix not in (".svg", ".png"):
        parser.error(f"the figure must be a .svg or .png file, got {arguments.figure}")
    try:
        report = json.loads(arguments.results.read_text())
        cases, card = speedups(report, arguments.peer), report["card"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"can't draw {arguments.results}: {error!r}")
    if not cases:
        parser.error(f"{arguments.results} has no row whose peer is {arguments.peer}")
    # With no random ids and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "jax_fused"}):
        figure = draw(cases, card, arguments.peer)
        figure.savefig(arguments.figure, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
