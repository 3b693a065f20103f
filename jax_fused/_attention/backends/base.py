"""What a back end declares."""

import abc
from typing import ClassVar, NamedTuple

from jax_fused._attention.problem import Problem
from jax_fused._core.sharding import Arrays
from jax_fused._core.target import Target

QUERY_TILE = 128
BLOCK_OVERHEAD = 1.0  # in microseconds
MOST_BLOCKS_ACROSS = 65535  # on a grid's second and third axes


class Tile(NamedTuple):
    """A kernel's step, with the head sizes that it is built for."""

    queries: int
    keys: int
    head_size: int
    value_size: int


class Chunks(NamedTuple):
    """How many ways a key tile's work is split over its group's heads, and over the queries."""

    heads: int = 1
    queries: int = 1

    @property
    def parts(self) -> int:
        return self.heads * self.queries


class Launch(NamedTuple):
    """What a handler is told to do. It chooses nothing but the instance for the call's options."""

    kernel: str
    tile: Tile
    splits: int  # of a forward pass's keys, between blocks
    chunks: Chunks  # of a backward pass
    workspace_bytes: int


class Backend(abc.ABC):
    name: ClassVar[str]
    is_fused: ClassVar[bool] = False
    is_for_lists: ClassVar[bool] = False  # It is offered those with key_indices, or the others.
    has_tangents: ClassVar[bool] = False  # If not, it isn't offered a tangent pass.
    has_max_logit: ClassVar[bool] = False  # If not, that is taken from its `split_lse`.
    log_of_base: ClassVar[float] = 1  # what turns its `split_lse` into natural logarithms

    def is_offered(self, problem: Problem, target: Target) -> bool:
        """Whether it is in the table at all. One that isn't goes unmentioned in `explain`."""
        return True

    @abc.abstractmethod
    def refusal(self, problem: Problem, target: Target) -> str | None:
        """Why it can't solve the problem on the target, or None if it can."""

    @abc.abstractmethod
    def cost(self, problem: Problem, target: Target) -> float:
        """Rough microseconds on an H100. Only the ratios between back ends matter."""

    def launch(self, problem: Problem, target: Target) -> Launch | None:
        return None

    @abc.abstractmethod
    def solve(self, problem: Problem, target: Target) -> Arrays:
        """At least `problem.results`, for one device's operands. None of those is empty."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def keys_in_reach(problem: Problem) -> int:
    """How many keys a tile of queries may see."""
    sizes, (left, right) = problem.sizes, problem.options.window
    if left is None or right is None:
        return sizes.keys
    return min(sizes.keys, left + right + min(sizes.queries, QUERY_TILE))


def time_in_tiles(problem: Problem, target: Target, tile_bytes: float, pace: float) -> float:
    """The time if each tile of queries passes so many bytes of keys and values, at `pace` bytes a
    microsecond on each multiprocessor."""
    sizes = problem.sizes
    tiles = sizes.batch * sizes.heads * ceil_div(sizes.queries, QUERY_TILE)
    return ceil_div(tiles, target.multiprocessors) * (tile_bytes / pace + BLOCK_OVERHEAD)
