"""What a row of the benchmark is, and how it is checked and measured."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from benchmarks.timing import Call, Timing, race

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    arguments: Callable[[], Sequence[Any]]
    ours: Function
    peers: dict[str, Function]  # the fastest one counts
    min_speedup: float
    needed_bytes: int | None = None  # given where the job is to reach the copy rate
    in_place: bool = False
    tolerance: float = 0.03
    # Given where the peers solve another problem, so that the results can't be compared.
    peer_arguments: Callable[[], Sequence[Any]] | None = None


@dataclasses.dataclass(frozen=True)
class Measurement:
    name: str
    ours: Timing
    peer: Timing
    peer_name: str
    speedup: float
    share_of_copy_rate: float | None
    agrees: bool  # with the first peer's results
    meets_target: bool


MIN_SHARE_OF_COPY_RATE = 0.85


def normal(seed: int, shape: Sequence[int], dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def training(function: Function, inputs: int) -> Function:
    """Forward and backward. Takes the cotangent, `inputs` differentiated arrays, then the rest."""

    def step(cotangent: jax.Array, *arguments: Any) -> Any:
        out, pull = jax.vjp(lambda *x: function(*x, *arguments[inputs:]), *arguments[:inputs])
        return out, pull(cotangent)

    return step


def forward_and_train(
    name: str,
    arguments: Callable[[], Sequence[Any]],
    ours: Function,
    peers: dict[str, Function],
    min_speedup: float,
    peer_arguments: Callable[[], Sequence[Any]] | None = None,
) -> Iterator[Case]:
    """Two cases of attention, whose first three arguments are queries, keys and values."""

    def with_cotangent(make: Callable[[], Sequence[Any]]) -> list[Any]:
        query, *others = make()
        return [normal(3, query.shape, query.dtype), query, *others]

    yield Case(
        f"{name}, forward", arguments, ours, peers, min_speedup, peer_arguments=peer_arguments
    )
    yield Case(
        f"{name}, train",
        lambda: with_cotangent(arguments),
        training(ours, 3),
        {peer: training(function, 3) for peer, function in peers.items()},
        min_speedup,
        tolerance=0.1,
        peer_arguments=peer_arguments and (lambda: with_cotangent(peer_arguments)),
    )


@jax.jit
def worst_row(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = actual.astype(jnp.float32), expected.astype(jnp.float32)
    # A row whose terms cancel is held to the size of a typical row.
    largest = abs(expected).max(-1)
    size = largest + jnp.sqrt(jnp.mean(largest**2))
    return jnp.nan_to_num(abs(actual - expected).max(-1) / size, nan=jnp.inf).max()


def compile_case(case: Case) -> dict[str, Any]:
    ours = jax.jit(case.ours, donate_argnums=(0,) if case.in_place else ())
    shapes = jax.eval_shape(case.peer_arguments or case.arguments)
    peers = {name: jax.jit(peer).lower(*shapes).compile() for name, peer in case.peers.items()}
    return peers | {"ours": ours.lower(*jax.eval_shape(case.arguments)).compile()}


def measure(case: Case, compiled: dict[str, Any], copy_rate: float) -> Measurement:
    arguments = case.arguments()
    ours = Call(compiled["ours"], arguments)
    arguments = case.peer_arguments() if case.peer_arguments else arguments
    peers = {name: Call(compiled[name], arguments) for name in case.peers}
    result = ours()
    # With nothing to compare with, a result still has to be finite.
    expected = result if case.peer_arguments else next(iter(peers.values()))()
    agrees = bool(max(jax.tree.leaves(jax.tree.map(worst_row, result, expected))) <= case.tolerance)
    timings = race({"ours": ours} | peers)
    best = min(peers, key=lambda name: timings[name].kernel_us)
    time = timings["ours"].kernel_us
    speedup = timings[best].kernel_us / time
    share = None if case.needed_bytes is None else case.needed_bytes / time / copy_rate
    meets = speedup >= case.min_speedup and (share is None or share >= MIN_SHARE_OF_COPY_RATE)
    return Measurement(
        case.name, timings["ours"], timings[best], best, speedup, share, agrees, agrees and meets
    )
