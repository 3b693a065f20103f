"""Checks and times every case, and prints a Markdown table.

Exits with 1 if a target is missed, a result is wrong, or a case or a peer fails.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import (
    attention,
    blocks,
    blockwise,
    chosen_keys,
    compile_time,
    cudnn_packed,
    decode,
    flex,
    grids,
    layers,
    options,
    random_blocks,
    random_sweep,
    real_data,
    rules,
    serving,
    shapes,
    shared_gpu,
    short,
    sparse_sweep,
    steps,
    sweep,
    tangents,
    widths,
)
from benchmarks.case import Case
from benchmarks.measure import compile_case, measure
from benchmarks.report import Report, means
from benchmarks.timing import copy_rate

GROUPS = (
    blocks,
    attention,
    real_data,
    options,
    decode,
    serving,
    steps,
    shapes,
    short,
    blockwise,
    rules,
    chosen_keys,
    grids,
    layers,
    tangents,
    widths,
    cudnn_packed,
)


def _flex_records(path: str) -> dict[str, Any]:
    try:
        records = dict(json.loads(Path(path).read_text())["flex"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"can't read a report from {path}: {error!r}") from error
    if not records:
        raise argparse.ArgumentTypeError(f"{path} has no times of {flex.NAME}")
    return records


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only cases whose name matches")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    parser.add_argument("--sweep", action="store_true", help="other shapes, in search of cliffs")
    parser.add_argument(
        "--flex-times",
        type=_flex_records,
        metavar="FILE",
        help="take FlexAttention's times and results from this earlier --json, and don't run it",
    )
    parser.add_argument(
        "--no-extras", action="store_true", help="leave out the peers that no target depends on"
    )
    return parser


def _without_extras(case: Case) -> Case:
    rule = None if case.peers else case.flex_rule
    return dataclasses.replace(case, extra_peers={}, flex_rule=rule)


def _leave_memory_for_workers() -> None:
    """JAX reserves its share of the GPU in one piece, which the largest cases need."""
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.65"


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    runs_flex = flex.is_installed() and not (arguments.flex_times or arguments.sweep)
    if runs_flex:
        _leave_memory_for_workers()
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmarks need a CUDA device, and JAX found {jax.devices()}")
    is_wanted = re.compile(arguments.k).search
    groups = (sweep, sparse_sweep, random_sweep, random_blocks) if arguments.sweep else GROUPS
    every = [case for group in groups for case in group.cases()]
    cases = [case for case in every if is_wanted(case.name)]
    if arguments.no_extras:
        cases = list(map(_without_extras, cases))
    times_compiling = not arguments.sweep and any(map(is_wanted, compile_time.MAX_SECONDS))
    shares_gpu = not arguments.sweep and any(map(is_wanted, shared_gpu.FUNCTIONS))
    times_eager = not arguments.sweep and is_wanted(layers.EAGER)
    if not (cases or times_compiling or shares_gpu or times_eager):
        parser.error(f"-k {arguments.k!r} matches no case")

    card = jax.devices()[0].device_kind
    with contextlib.closing(flex.Peers(card, arguments.flex_times)) as flex_peers:
        if runs_flex:
            flex_peers.start(cases)
        with ThreadPoolExecutor() as pool:
            # The cases that compile one at a time go first, so that they don't finish last.
            queue = sorted(cases, key=lambda case: not case.fills_memory)
            programs = {case.name: pool.submit(compile_case, case) for case in queue}
        compile_times = compile_time.measure() if times_compiling else []
        # From here on, one contender at a time has the GPU.
        flex_peers.wait_until_compiled()
        rate = copy_rate()
        report, speedups = Report(card, rate), {}
        report.summaries += [*compile_times, *(shared_gpu.measure() if shares_gpu else ())]
        report.summaries += [layers.measure_eager()] if times_eager else []
        for case in cases:
            first, *extras = measure(case, programs[case.name].result(), flex_peers, rate)
            for row in (first, *extras):
                report.add(row)
            if first.speedup and first.agrees and not first.error:
                speedups[case.name] = first.speedup
            # A run that hangs or is killed still leaves what it has measured.
            if arguments.json:
                report.write(arguments.json, flex_peers.records)
    report.summaries += means(every, speedups)
    if arguments.json:
        report.write(arguments.json, flex_peers.records)
    report.print_ending()
    return 0 if report.is_fine else 1


if __name__ == "__main__":
    sys.exit(main())
