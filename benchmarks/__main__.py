"""Checks and times every case, and prints a Markdown table. Exits with 1 if a target is missed."""

import argparse
import dataclasses
import json
import re
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from benchmarks import attention, blocks, decode, options, sweep
from benchmarks.case import Measurement, compile_case, measure
from benchmarks.timing import copy_rate

COLUMNS = (
    "case",
    "ours, µs (wall)",
    "peer, µs (wall)",
    "peer",
    "speed-up",
    "of copy rate",
    "target",
)


def _cells(row: Measurement) -> tuple[str, ...]:
    return (
        row.name,
        *(f"{time.kernel_us:.1f} ({time.wall_us:.0f})" for time in (row.ours, row.peer)),
        row.peer_name,
        f"{row.speedup:.2f}x",
        "" if row.share_of_copy_rate is None else f"{row.share_of_copy_rate:.0%}",
        "met" if row.meets_target else "MISSED" if row.agrees else "WRONG RESULT",
    )


def _print_row(cells: tuple[str, ...]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _report_mean(rows: list[Measurement], mode: str, least: float) -> bool:
    dense = [row.speedup for row in rows if re.fullmatch(f"dense .*, {mode}", row.name)]
    if len(dense) < 2 * len(attention.DENSE):
        return True
    mean = statistics.geometric_mean(dense)
    print(f"\nGeometric mean of the dense cases, {mode}: {mean:.3f}x (target {least}x)")
    return mean >= least


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parser.add_argument("--sweep", action="store_true", help="other shapes, in search of cliffs")
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmarks need a CUDA device, and JAX found {jax.devices()}")
    groups = [sweep] if arguments.sweep else [blocks, attention, options, decode]
    cases = [c for group in groups for c in group.cases() if re.search(arguments.k, c.name)]
    if not cases:
        parser.error(f"-k {arguments.k!r} matches no case")

    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(compile_case, cases))
    rate, card = copy_rate(), jax.devices()[0].device_kind
    print(f"{card}, jax {jax.__version__}, copy rate {rate / 1e6:.2f} TB/s\n")
    _print_row(COLUMNS)
    _print_row(("---",) * len(COLUMNS))
    rows = []
    for case, compiled in zip(cases, programs, strict=True):
        rows.append(measure(case, compiled, rate))
        _print_row(_cells(rows[-1]))
    if arguments.json:
        report = {"card": card, "jax": jax.__version__, "rows": list(map(dataclasses.asdict, rows))}
        arguments.json.write_text(json.dumps(report, indent=1))
    means_met = [_report_mean(rows, *target) for target in attention.MIN_MEAN_SPEEDUP.items()]
    return 0 if all(row.meets_target for row in rows) and all(means_met) else 1


if __name__ == "__main__":
    sys.exit(main())
