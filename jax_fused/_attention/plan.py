"""The one function from a problem and a card to all that is chosen for it."""

import dataclasses

from jax_fused._attention.backends import BACKENDS
from jax_fused._attention.backends.base import Backend, Launch
from jax_fused._attention.problem import Problem
from jax_fused._core import extension
from jax_fused._core.target import SWITCH, Target
from jax_fused._core.warn import warn_once

ASKED_FOR_XLA = "implementation is 'xla'"


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str  # of the back end
    refusals: tuple[tuple[str, str], ...]  # each preferred back end, and why it was passed over
    launch: Launch | None = None  # if it is one of our kernels

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.name]

    @property
    def why_not_fused(self) -> str | None:
        """The refusal of a portable kernel, as that takes all that any does."""
        if self.backend.is_fused:
            return None
        refusals = dict(self.refusals)
        return (
            refusals.get("portable_lists")
            or refusals.get("portable_serving")
            or refusals["portable"]
        )

    def require_fused(self, implementation: str | None = "cuda") -> None:
        if self.why_not_fused:
            raise ValueError(
                f"implementation={implementation!r} can't run this call: {self.why_not_fused}"
            )

    def warn_unless_fused(self, target: Target) -> None:
        if target.forces_cudnn and target.why_no_cudnn:
            warn_once(f"{SWITCH} is 'cudnn', but that back end can't run: {target.why_no_cudnn}.")
        if not target.is_gpu or not self.why_not_fused:
            return
        if target.why_no_kernels:
            extension.warn_of_plain_jax(target.why_no_kernels)
            return
        drawback = "keeps T x S weights in memory" if self.name == "composed" else "is plain JAX"
        warn_once(f"attention takes the {self.name} path, which {drawback}: {self.why_not_fused}.")


def plan(problem: Problem, target: Target, *, prefer_fused: bool = False) -> Plan:
    """The cheapest back end that takes the problem. `prefer_fused` puts the fused ones first."""
    reasons = {
        name: backend.refusal(problem, target)
        for name, backend in BACKENDS.items()
        if backend.is_for_lists == problem.has_lists
        and backend.is_offered(problem, target)
        and (backend.has_tangents or not problem.tangents)
    }
    able = [BACKENDS[name] for name, reason in reasons.items() if reason is None]
    if prefer_fused:
        able = [backend for backend in able if backend.is_fused] or able
    best = min(able, key=lambda backend: backend.cost(problem, target)) if able[1:] else able[0]
    slower = f"the {best.name} back end is faster here"
    if not best.is_fused:
        slower += "; implementation='cuda' overrides"
    preferred = list(reasons)[: list(reasons).index(best.name)]
    refusals = tuple((name, reasons[name] or slower) for name in preferred)
    return Plan(best.name, refusals, best.launch(problem, target))


def only(name: str, reason: str) -> Plan:
    """The plan where the caller leaves no choice."""
    return Plan(name, tuple((other, reason) for other in ("decode", "hopper", "portable")))
