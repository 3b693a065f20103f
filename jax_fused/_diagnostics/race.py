"""Checks and times one attention call, by this package, by cuDNN and by XLA."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from jax_fused._diagnostics import timing

Attend = Callable[..., jax.Array]

OURS = "jax_fused"
CONTENDERS: dict[str, Attend] = {
    OURS: jax_fused.dot_product_attention,
    "cuDNN": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
    "XLA": functools.partial(jax.nn.dot_product_attention, implementation="xla"),
}

# A head's error, relative to its norm, may be that of five roundings to bfloat16.
_TOLERANCE = 5 * 2.0**-8
_ROUNDS = 5
# What JAX raises when cuDNN refuses a call or is missing, and when the memory runs out.
_FAILURES = (NotImplementedError, RuntimeError, ValueError)


@dataclasses.dataclass(frozen=True)
class Case:
    """A call that `jax.nn.dot_product_attention` takes too."""

    name: str
    shape: tuple[int, int, int, int]  # of the query
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    keys: int | None = None
    key_heads: int | None = None
    documents: int = 0  # in each example, kept apart by a mask
    dtype: str = "bfloat16"
    trains: bool = True

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward", "training") if self.trains else ("forward",)


@dataclasses.dataclass(frozen=True)
class Failure:
    verdict: str
    detail: str


@dataclasses.dataclass(frozen=True)
class Result:
    case: Case
    pass_name: str
    backend: str  # ours
    outcomes: dict[str, float | Failure]  # the microseconds of each contender that was right


def run(case: Case) -> Iterator[Result]:
    """Yields a result for each of the case's passes."""
    x, expected = _operands(case), None
    for pass_name in case.passes:
        steps = {
            name: functools.partial(_step, attend, case, pass_name == "training")
            for name, attend in CONTENDERS.items()
        }
        outcomes: dict[str, float | Failure] = {}
        calls: dict[str, Callable[[], Any]] = {}
        for name, step in steps.items():
            try:
                expected = expected or _expected(case, x)
                call = functools.partial(jax.jit(step).lower(x).compile(), x)
                # The maximum of NumPy keeps a NaN, which Python's may drop.
                error = np.max([_error(*pair) for pair in zip(call(), expected, strict=False)])
            except _FAILURES as failure:
                outcomes[name] = _described(failure)
                continue
            if error <= _TOLERANCE:
                calls[name] = call
            else:
                outcomes[name] = Failure("WRONG", f"a head is off by {error:.1e} of its norm")
        backends = dict.fromkeys(entry.backend for entry in jax_fused.explain(steps[OURS], x))
        yield Result(case, pass_name, ", ".join(backends), outcomes | _microseconds(calls))


def _operands(case: Case) -> dict[str, jax.Array]:
    batch, queries, heads, size = case.shape
    of_keys = (batch, case.keys or queries, case.key_heads or heads, size)
    shapes = {"query": case.shape, "key": of_keys, "value": of_keys, "d_output": case.shape}
    x = {
        name: jax.random.normal(jax.random.key(seed), shape, case.dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    if case.documents:
        ids = np.sort(np.random.default_rng(0).integers(case.documents, size=(batch, queries)))
        x["mask"] = jnp.asarray(ids[:, None, :, None] == ids[:, None, None, :])
    return x


def _step(attend: Attend, case: Case, trains: bool, x: dict[str, jax.Array]) -> list[jax.Array]:
    """The output, and in training the gradients of the query, the key and the value."""
    attend = functools.partial(attend, mask=x.get("mask"), **case.options)
    if not trains:
        return [attend(x["query"], x["key"], x["value"])]
    output, pullback = jax.vjp(attend, x["query"], x["key"], x["value"])
    return [output, *pullback(x["d_output"])]


def _expected(case: Case, x: dict[str, jax.Array]) -> list[jax.Array]:
    """By `jax.nn` in full float32, one example at a time so that a small card has room."""

    def of_one(example: dict[str, jax.Array]) -> list[jax.Array]:
        wide = {
            name: (array if name == "mask" else array.astype(jnp.float32))[None]
            for name, array in example.items()
        }
        return [array[0] for array in _step(jax.nn.dot_product_attention, case, case.trains, wide)]

    with jax.default_matmul_precision("highest"):
        # It runs once, so tuning its products would only delay the race.
        options = {"xla_gpu_autotune_level": 0}
        expected: list[jax.Array] = jax.jit(
            functools.partial(jax.lax.map, of_one), compiler_options=options
        )(x)
    return expected


@jax.jit
def _error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    """The worst over the examples and heads of `[B, T, N, H]`."""
    squares = jnp.square(actual.astype(jnp.float32) - expected).sum((1, 3))
    return jnp.sqrt((squares / jnp.square(expected).sum((1, 3))).max())


def _described(failure: Exception) -> Failure:
    detail = str(failure).strip().partition("\n")[0]
    if "RESOURCE_EXHAUSTED" in detail:
        return Failure("no memory", detail)
    return Failure("refused" if isinstance(failure, NotImplementedError) else "failed", detail)


def _microseconds(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    samplers = {name: functools.partial(timing.wall_us, call) for name, call in calls.items()}
    samples = timing.in_turns(samplers, _ROUNDS)
    return {name: statistics.median(own) for name, own in samples.items()}
