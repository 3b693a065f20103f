"""The one description of an attention call, which every back end reads."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention import remainder
from jax_fused._attention.dropout import Dropout
from jax_fused._attention.layout import DEFAULT, Layout, Views
from jax_fused._attention.operands import OPERANDS, TANGENT, Operands, operand
from jax_fused._attention.rules.hoist import Rule
from jax_fused._core import checks
from jax_fused._core.logits import Window
from jax_fused._core.sharding import Arrays

Types = dict[str, jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class Options:
    """What is known while tracing."""

    window: Window
    traced_scale: bool
    soft_cap: float | None = None
    dropout: Dropout | None = None
    precision: Any = None
    reproducible: bool = False
    with_max_logit: bool = False
    with_key_weights: bool = False
    block_size: tuple[int, int] = (1, 1)  # The queries and the keys of a list's entry.
    grid: tuple[int, ...] = ()  # that the tokens lie on, if that is known
    score_rule: Rule | None = None
    mask_rule: Rule | None = None
    quantized: bool = False
    # With pages, `key` and `value` are the pool `[1, pages * page_size, K, H]`.
    page_size: int = 0
    # The keys are only some of those that `output` and `lse` cover, as in a ring's backward pass.
    is_partial: bool = False
    # In latent attention `value` is `key` again, and the values are so many of its entries.
    value_size: int = 0
    # Our kernels read the scale and the offset from operands, but cuDNN must know them beforehand.
    known_scale: float | None = None
    has_zero_offset: bool = False
    # The caller's. "cuda" rules out cuDNN, even in passes that may leave the fused kernels.
    implementation: str | None = None
    # That of a primitive's arrays. A `Problem` always has the default.
    layout: Layout = DEFAULT

    @property
    def in_default_layout(self) -> "Options":
        return self if self.layout.is_default else dataclasses.replace(self, layout=DEFAULT)

    @property
    def requires_fused(self) -> bool:
        return self.implementation in ("cuda", "cudnn")

    @property
    def rules(self) -> list[Rule]:
        return [rule for rule in (self.mask_rule, self.score_rule) if rule]

    def attributes(self) -> dict[str, Any]:
        """As ffi/kernels/attention/core/options.h names them. One that isn't in use is left out."""
        attributes = {
            "soft_cap": self.soft_cap and np.float32(self.soft_cap),
            "exact_top": self.with_max_logit,
            "page_size": self.page_size,
            "has_score_rule": self.score_rule is not None,
            "has_mask_rule": self.mask_rule is not None,
        }
        used = {name: a for name, a in attributes.items() if a}
        return self.window.attributes() | (self.dropout.attributes() if self.dropout else {}) | used


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    sequences: int = 0  # packed in each batch entry
    entry_bytes: int = 2

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.keys


@dataclasses.dataclass(frozen=True)
class Problem:
    """One pass of one call. To choose a back end, shapes will do for the operands.

    All operands have the same number of batch axes, each of them full or of size 1.
    """

    options: Options
    x: Arrays
    results: Types  # those that are wanted
    views: Views | None = None  # If some of `x` are views, this finds what they are views of.

    @property
    def given(self) -> Operands[jax.Array]:
        return Operands(self.x)

    @property
    def wanted(self) -> Operands[jax.ShapeDtypeStruct]:
        return Operands(self.results)

    @property
    def is_backward(self) -> bool:
        return self.given.d_output is not None

    @property
    def tangents(self) -> Arrays:
        """Those that a tangent pass carries along with its forward pass, by their operands."""
        return tangents_in(self.x)

    @property
    def is_paged(self) -> bool:
        return self.given.block_tables is not None or self.given.is_ragged

    @property
    def stands_in_for_float32(self) -> bool:
        """Whether it is a backward pass of backends/float32.py, whose gradients stay float32."""
        return "d_key" in self.results and self.results["d_key"].dtype != self.x["key"].dtype

    @property
    def has_lists(self) -> bool:
        return self.given.key_indices is not None

    @property
    def serving_features(self) -> list[str]:
        """What a paged call needs, in the user's words, that only the serving kernels have."""
        given, options = self.given, self.options
        shares_scale = options.value_size and given.key_scales is not None
        features = {
            "ragged queries (cu_seqlens)": given.is_ragged,
            "float8 pages": self.x["key"].dtype != self.x["query"].dtype,
            "key_scale": given.key_scales is not None,
            "value_scale": given.value_scales is not None and not shares_scale,
            "a scale for each token": given.key_row_scales is not None,
            "a latent cache (value_size)": options.value_size,
            "reproducible=True over pages": options.reproducible,
        }
        return [name for name, is_used in features.items() if is_used and self.is_paged]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.results["d_query" if self.is_backward else "output"].shape[:-3]

    @functools.cached_property
    def sizes(self) -> Sizes:
        x = self.x
        queries, heads, head_size = x["query"].shape[-3:]
        keys, key_heads, value_size = x["value"].shape[-3:]
        if self.is_paged:
            tables = x["sequence_tables" if self.given.is_ragged else "block_tables"]
            keys = reach_of_table(tables.shape[-1] * self.options.page_size, queries)
        sequences = x["query_starts"].shape[-1] - 1 if self.given.is_packed else 0
        return Sizes(
            math.prod(self.batch),
            queries,
            keys,
            heads,
            key_heads,
            head_size,
            self.options.value_size or value_size,
            sequences,
            x["query"].dtype.itemsize,
        )

    @property
    def why_symbolic(self) -> str | None:
        for name, row in OPERANDS.items():
            if name in self.x and checks.is_symbolic(shape := self.x[name].shape):
                return (
                    f"it needs fixed sizes, and {row.argument or name} has the symbolic "
                    f"shape {shape}; export one program for each shape"
                )
        return None

    def but(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def wanted_of(self, out: Arrays) -> Arrays:
        """Just the wanted results, each in its type."""
        return {name: out[name].astype(like.dtype) for name, like in self.results.items()}

    def forward_pass(self) -> "Problem":
        x = {name: a for name, a in self.x.items() if not name.startswith(("d_", TANGENT))}
        return forward_problem(self.options, x)


def reach_of_table(capacity: int, queries: int) -> int:
    """How many keys a paged sequence can have. Those beyond its table read as NaN.

    With more than this, all of its queries would stand beyond the table, as they do with this many.
    """
    return capacity + queries


def tangents_in(x: Arrays) -> Arrays:
    return {name.removeprefix(TANGENT): a for name, a in x.items() if name.startswith(TANGENT)}


def forward_results(options: Options, x: Arrays) -> dict[str, tuple[tuple[int, ...], Any]]:
    """The trailing shape and the type of all that a forward pass can give."""
    rows, real = x["query"].shape[-3:-1], checks.compute_dtype(x["query"].dtype)
    size = options.value_size or x["value"].shape[-1]
    results = {"output": ((*rows, size), x["query"].dtype), "lse": (rows, real)}
    results["split_lse"] = ((*rows, 2), real)
    if remainder.is_kept(x["query"].dtype):
        results[remainder.NAME] = results["output"]
    if options.with_max_logit:
        results["max_logit"] = (rows, jnp.dtype(jnp.float32))
    if options.with_key_weights:
        shape = (rows[0], x["key"].shape[-2], x["key_indices"].shape[-1])
        results["key_weights"] = (shape, jnp.dtype(jnp.float32))
    return results


def forward_problem(options: Options, x: Arrays) -> Problem:
    batch = jnp.broadcast_shapes(
        *(a.shape[: a.ndim - len(operand(name).axes)] for name, a in x.items())
    )
    results = {
        name: jax.ShapeDtypeStruct((*batch, *shape), dtype)
        for name, (shape, dtype) in forward_results(options, x).items()
    }
    return Problem(options, x, results)
