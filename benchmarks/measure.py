"""Compiles, checks and times a case. What goes wrong becomes part of the case's rows."""

import contextlib
import dataclasses
import functools
import operator
import threading
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks import flex
from benchmarks.case import Case
from benchmarks.compare import agree, sample, worst_row
from benchmarks.timing import Call, Contender, Eager, Timing, race

MIN_SHARE_OF_COPY_RATE = 0.85
OURS = "ours"

_all_memory = threading.Lock()


@dataclasses.dataclass
class Row:
    """Our time beside one peer's."""

    name: str
    peer_name: str
    ours: Timing | None = None
    peer: Timing | None = None
    speedup: float | None = None
    min_speedup: float | None = None
    tflops: float | None = None
    peer_tflops: float | None = None
    share_of_copy_rate: float | None = None
    share_by_kept_bytes: float | None = None
    slower_peers: dict[str, Timing] = dataclasses.field(default_factory=dict)
    agrees: bool = True
    meets_target: bool | None = None  # None with no target, or with no peer to hold it against
    error: str = ""
    note: str = ""

    @property
    def is_fine(self) -> bool:
        return self.agrees and not self.error and self.meets_target is not False


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}"


@dataclasses.dataclass
class Compiled:
    """A case's programs and failures, each under the name of its contender."""

    programs: dict[str, Any] = dataclasses.field(default_factory=dict)
    errors: dict[str, str] = dataclasses.field(default_factory=dict)
    flops: int | None = None


@contextlib.contextmanager
def _noting(errors: dict[str, str], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.setdefault(name, describe(error))


def _has_own_problem(case: Case, name: str) -> bool:
    return case.peer_arguments is not None and name in case.peers


def compile_case(case: Case) -> Compiled:
    compiled = Compiled()
    # XLA tunes its products while it compiles, on buffers of their full size.
    with _all_memory if case.fills_memory else contextlib.nullcontext():
        for name, function in ({OURS: case.ours} | case.peers | case.extra_peers).items():
            make = case.peer_arguments if _has_own_problem(case, name) else None
            donated = (0,) if case.in_place and (name == OURS or case.peers_in_place) else ()
            with _noting(compiled.errors, name):
                shapes = jax.eval_shape(make or case.arguments)
                compiled.programs[name] = (
                    Eager(function)
                    if case.is_eager
                    else jax.jit(function, donate_argnums=donated).lower(*shapes).compile()
                )
    with _noting(compiled.errors, OURS):
        compiled.flops = case.flops()
        # The comparisons would otherwise be compiled later, one at a time.
        if (results := getattr(compiled.programs.get(OURS), "out_info", None)) is not None:
            for like in jax.tree.leaves(jax.eval_shape(case.compared, results)):
                worst_row.lower(like, like).compile()
    return compiled


class _Trial:
    """One case's contenders, as they are checked and then timed."""

    def __init__(self, case: Case, compiled: Compiled, flex_peers: flex.Peers) -> None:
        self.case, self.flops, self.errors = case, compiled.flops, dict(compiled.errors)
        self.contenders: dict[str, Contender] = {}
        self.timings: dict[str, Timing] = {}
        self.disagreeing: set[str] = set()
        self.flex_peer: flex.Peer | None = None
        with _noting(self.errors, flex.NAME):
            self.flex_peer = flex_peers.find(case)
        self._check(compiled.programs)
        # The peers are timed even when ours has failed, since their times can be used again.
        timed = self.flex_peer.timed if self.flex_peer else None
        if isinstance(timed, Timing):
            self.timings[flex.NAME] = timed
        elif timed:
            self.contenders[flex.NAME] = timed
        with _noting(self.errors, OURS):
            self.timings |= race(self.contenders)
        if self.flex_peer and flex.NAME in self.timings:
            flex_peers.record(case, self.flex_peer, self.timings[flex.NAME])

    def _check(self, programs: dict[str, Any]) -> None:
        """Runs each program once, ours first. Those that run become contenders."""
        case, ours = self.case, None
        made = functools.cache(lambda make: make())
        compared = [*list(case.peers)[:1], *case.extra_peers]
        for name, program in programs.items():
            with _noting(self.errors, name):
                is_apart = _has_own_problem(case, name)
                call = Call(program, made(case.peer_arguments if is_apart else case.arguments))
                result = case.compared(call())
                if name == OURS:
                    ours = result
                # With nothing to compare with, our result still has to be finite.
                is_compared = name == OURS or (name in compared and not is_apart)
                if ours is not None and is_compared and not agree(ours, result, case.tolerance):
                    self.disagreeing.add(name)
                self.contenders[name] = call
        if self.flex_peer and ours is not None:
            with _noting(self.errors, flex.NAME):
                if not agree(jax.tree.map(sample, ours), self.flex_peer.samples, case.tolerance):
                    self.disagreeing.add(flex.NAME)

    def row(self, peers: list[str]) -> Row:
        """Against the fastest of `peers`, with no target yet."""
        timed = {name: self.timings[name] for name in peers if name in self.timings}
        time_of = operator.attrgetter("wall_us" if self.case.is_eager else "kernel_us")
        best = min(timed, key=lambda name: time_of(timed[name]), default=peers[0])
        row = Row(self.case.name, best, self.timings.get(OURS), timed.pop(best, None))
        row.slower_peers = timed
        row.agrees = self.disagreeing.isdisjoint([OURS, *peers])
        failed = [name for name in (OURS, *peers) if name in self.errors]
        row.error = "\n".join(f"{name}: {self.errors[name]}" for name in failed)
        if row.ours and row.peer:
            row.speedup = time_of(row.peer) / time_of(row.ours)
        if self.flops and row.ours:
            row.tflops = self.flops / row.ours.kernel_us / 1e6
        if self.flops and row.peer and not _has_own_problem(self.case, best):
            row.peer_tflops = self.flops / row.peer.kernel_us / 1e6
        if best == flex.NAME and self.flex_peer:
            row.note = self.flex_peer.note
        return row


def _judge(row: Row, case: Case, copy_rate: float) -> None:
    if row.ours and case.needed_bytes:
        row.share_of_copy_rate = case.needed_bytes / row.ours.kernel_us / copy_rate
    if row.ours and case.kept_bytes:
        row.share_by_kept_bytes = case.kept_bytes / row.ours.kernel_us / copy_rate
    row.min_speedup, row.note = case.min_speedup, row.note or case.note
    if case.min_speedup is None:
        return
    if row.error or not row.agrees:
        row.meets_target = False
    elif row.speedup is not None:
        share = row.share_of_copy_rate
        is_at_limit = share is None or share >= MIN_SHARE_OF_COPY_RATE
        row.meets_target = row.speedup >= case.min_speedup and is_at_limit


def measure(case: Case, compiled: Compiled, flex_peers: flex.Peers, copy_rate: float) -> list[Row]:
    """The row that holds the case's target, then one for each extra peer."""
    trial = _Trial(case, compiled, flex_peers)
    first = trial.row(list(case.peers) or [flex.NAME])
    _judge(first, case, copy_rate)
    extras = list(case.extra_peers)
    if case.peers and (trial.flex_peer or flex.NAME in trial.errors):
        extras.append(flex.NAME)
    return [first, *(trial.row([name]) for name in extras)]
