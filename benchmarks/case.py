"""What a case of the benchmark is, and helpers that make cases."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Function = Callable[..., Any]
Shape = tuple[int, int, int, int]  # [B, S, N, H]

USUAL: Shape = (4, 4096, 16, 128)
COTANGENT_SEED = 3  # Queries, keys and values take the seeds below it.

# The forward pass has two products, the backward pass five and the tangents four, of two
# operations a term.
_FLOPS_PER_TERM = {"forward": 4, "train": 14, "jvp": 12}


@dataclasses.dataclass(frozen=True)
class Mean:
    """A target for the geometric mean of the speed-ups of the cases that name it."""

    name: str
    min_speedup: float


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    arguments: Callable[[], Sequence[Any]]
    ours: Function
    peers: dict[str, Function]  # The fastest one counts. With none, FlexAttention does.
    min_speedup: float | None  # None where the case only informs
    needed_bytes: int | None = None  # given where the job is to reach the copy rate
    in_place: bool = False
    tolerance: float = 0.03
    # Given where the peers solve another problem, so that the results can't be compared.
    peer_arguments: Callable[[], Sequence[Any]] | None = None

    _: dataclasses.KW_ONLY
    mode: str = "forward"
    peers_in_place: bool = False  # Their first argument is then donated too.
    # These take our arguments and get rows of their own, which have no target.
    extra_peers: dict[str, Function] = dataclasses.field(default_factory=dict)
    flex_rule: str | None = None  # the name of the rule with which FlexAttention does the same job
    # The visible entries times the head size. It is a function because some take a GPU to count.
    terms: Callable[[], int] | None = None
    kept_bytes: int | None = None  # given where the GPU must fetch more than the job keeps
    # Picks what to compare from each array of a result, where a peer leaves the rest undefined.
    defined_part: Function = lambda array: array
    # Makes results comparable, outside the timing, where a peer gives its own in parts.
    joined: Function = lambda result: result
    is_eager: bool = False  # Nothing is jitted then, and wall times are compared.
    fills_memory: bool = False  # whether two such cases can't share the GPU
    mean: Mean | None = None
    note: str = ""  # what a reader must know before quoting the figure

    def compared(self, result: Any) -> Any:
        return jax.tree.map(self.defined_part, self.joined(result))

    def flops(self) -> int | None:
        return None if self.terms is None else _FLOPS_PER_TERM[self.mode] * self.terms()


@functools.partial(jax.jit, static_argnums=1)
def _leading(entries: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return entries[: math.prod(shape)].reshape(shape)


def normal(seed: int, shape: Sequence[int], dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
    """`jax.random.normal`'s entries. That is slow to compile, so it gets only a few sizes."""
    count = 1 << (math.prod(shape) - 1).bit_length()
    return _leading(jax.random.normal(jax.random.key(seed), (count,), dtype), tuple(shape))


def heads(shape: Sequence[int], dtype: DTypeLike = jnp.bfloat16) -> list[jax.Array]:
    """Queries, keys and values."""
    return [normal(seed, shape, dtype) for seed in range(3)]


def band_terms(shape: Shape, is_causal: bool = False, window: int | None = None) -> int:
    """`Case.terms` for self-attention. A causal query sees itself and `window` keys before it."""
    batch, length, num_heads, size = shape
    reach = length if window is None else min(window + 1, length)
    entries = length * reach - reach * (reach - 1) // 2 if is_causal else length**2
    return batch * num_heads * entries * size


def training(function: Function, inputs: int) -> Function:
    """Forward and backward. Takes the cotangent, `inputs` differentiated arrays, then the rest."""

    def step(cotangent: jax.Array, *arguments: Any) -> Any:
        out, pull = jax.vjp(lambda *x: function(*x, *arguments[inputs:]), *arguments[:inputs])
        return out, pull(cotangent)

    return step


def forward_and_train(forward: Case, inputs: int = 3, **for_train: Any) -> Iterator[Case]:
    """A case of attention, whose first arguments are queries, keys and values, in both modes."""

    def with_cotangent(make: Callable[[], Sequence[Any]]) -> Callable[[], Sequence[Any]]:
        def arguments() -> list[Any]:
            query, *others = make()
            return [normal(COTANGENT_SEED, query.shape, query.dtype), query, *others]

        return arguments

    def trained(functions: dict[str, Function]) -> dict[str, Function]:
        return {name: training(function, inputs) for name, function in functions.items()}

    yield dataclasses.replace(forward, name=f"{forward.name}, forward")
    train = dataclasses.replace(
        forward,
        name=f"{forward.name}, train",
        mode="train",
        arguments=with_cotangent(forward.arguments),
        ours=training(forward.ours, inputs),
        peers=trained(forward.peers),
        extra_peers=trained(forward.extra_peers),
        tolerance=0.1,
        peer_arguments=forward.peer_arguments and with_cotangent(forward.peer_arguments),
    )
    yield dataclasses.replace(train, **for_train)
