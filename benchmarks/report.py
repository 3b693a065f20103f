"""Shows the results: as Markdown while they come, and as JSON with every sample."""

import dataclasses
import importlib.metadata
import json
import platform
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

import jax_fused
from benchmarks.case import Case
from benchmarks.measure import Row

COLUMNS = (
    "case",
    "ours, µs (wall)",
    "peer, µs (wall)",
    "peer",
    "speed-up",
    "TFLOP/s (peer's)",
    "of copy rate",
    "target",
)
_PACKAGES = ("jaxlib", "flax", "torch", "triton", "flash-attn3-jax")
_CUDA_PACKAGES = ("nvidia-cudnn", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime")


@dataclasses.dataclass(frozen=True)
class Summary:
    """A figure with a target that is no row of the table."""

    name: str
    value: float | None
    unit: str
    target: float
    meets_target: bool
    error: str = ""


def versions() -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "jax_fused": jax_fused.__version__,
        "jax": jax.__version__,
        "platform": jax.devices()[0].client.platform_version,
    }
    for package in importlib.metadata.distributions():
        name = (package.name or "").lower().replace("_", "-")
        if name in _PACKAGES or name.startswith(_CUDA_PACKAGES):
            found.setdefault(name, package.version)
    return found


def means(cases: Sequence[Case], speedups: dict[str, float]) -> Iterator[Summary]:
    """Each mean that is complete, since one over some of its cases could leave out the worst."""
    for mean in dict.fromkeys(case.mean for case in cases if case.mean):
        names = [case.name for case in cases if case.mean == mean]
        if all(name in speedups for name in names):
            value = statistics.geometric_mean(speedups[name] for name in names)
            name, least = f"Geometric mean of {mean.name}", mean.min_speedup
            yield Summary(name, value, "x", least, value >= least)


def _verdict(row: Row) -> str:
    if row.error:
        return "FAILED"
    if not row.agrees:
        return "WRONG RESULT"
    if row.meets_target is None:
        return "no peer" if row.peer is None else ""
    return "met" if row.meets_target else "MISSED"


def _shown(value: float | None, pattern: str) -> str:
    return "" if value is None else pattern.format(value)


def _print_cells(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_error(name: str, error: str) -> None:
    """Long errors are cut short. The JSON has all of them."""
    print(f"\nFAILED {name}\n\n```\n{error[:1200].strip()}\n```")


class Report:
    def __init__(self, card: str, copy_rate: float) -> None:
        self._head = {
            "card": card,
            "jax": jax.__version__,
            "versions": versions(),
            "copy_bytes_per_us": copy_rate,
        }
        self._notes: list[str] = []
        self.rows: list[Row] = []
        self.summaries: list[Summary] = []
        print(f"{card}, jax {jax.__version__}, copy rate {copy_rate / 1e6:.2f} TB/s\n")
        _print_cells(*COLUMNS)
        _print_cells(*["---"] * len(COLUMNS))

    def add(self, row: Row) -> None:
        self.rows.append(row)
        if row.note and row.note not in self._notes:
            self._notes.append(row.note)
        _print_cells(
            row.name,
            *(f"{x.kernel_us:.1f} ({x.wall_us:.0f})" if x else "" for x in (row.ours, row.peer)),
            row.peer_name + (f" [{self._notes.index(row.note) + 1}]" if row.note else ""),
            _shown(row.speedup, "{:.2f}x"),
            _shown(row.tflops, "{:.0f}") + _shown(row.peer_tflops, " ({:.0f})"),
            _shown(row.share_of_copy_rate, "{:.0%}")
            + _shown(row.share_by_kept_bytes, " ({:.0%} by kept bytes)"),
            _verdict(row),
        )

    def print_ending(self) -> None:
        for number, note in enumerate(self._notes, 1):
            print(f"\n[{number}] {note}")
        for summary in self.summaries:
            if summary.error:
                _print_error(summary.name, summary.error)
                continue
            value, target = f"{summary.value:.3f}{summary.unit}", f"{summary.target}{summary.unit}"
            verdict = "met" if summary.meets_target else "MISSED"
            print(f"\n{summary.name}: {value} (target {target}), {verdict}")
        for error in dict.fromkeys(row.error for row in self.rows if row.error):
            first, *others = (row.name for row in self.rows if row.error == error)
            _print_error(f"{first}{f' and {len(others)} more' if others else ''}", error)

    @property
    def is_fine(self) -> bool:
        return all(row.is_fine for row in self.rows) and all(x.meets_target for x in self.summaries)

    def write(self, path: Path, flex_records: dict[str, Any]) -> None:
        body = {"rows": self.rows, "summaries": self.summaries, "flex": flex_records}
        path.write_text(json.dumps(self._head | body, default=vars))
