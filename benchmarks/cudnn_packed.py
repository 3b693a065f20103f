"""Documents and packed sequences against cuDNN's packed form, which `jax.nn` doesn't offer."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from benchmarks.attention import LENGTHS, PADDED, fused, ragged_terms
from benchmarks.case import USUAL, Case, band_terms, forward_and_train, heads


def segments(lengths: np.ndarray, rows: int, row_length: int) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and offsets of sequences laid end to end, under the row where each starts.

    Spare places hold -1. JAX drops them and joins the rows, so a sequence may cross a row's end.
    """
    row, offset = np.divmod(np.cumsum(lengths) - lengths, row_length)
    place = np.arange(len(lengths)) - np.searchsorted(row, row)
    sizes, offsets = (np.full((rows, place.max() + more), -1, np.int32) for more in (1, 2))
    sizes[row, place], offsets[row, place] = lengths, offset
    return sizes, offsets


def _cudnn(inputs: list[jax.Array], lengths: np.ndarray, is_causal: bool) -> Any:
    # This module is private to JAX. Importing it here lets a change in it fail only these rows.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    query, key, value = inputs
    # As constants, these can be rearranged while compiling, which favours cuDNN.
    sizes, offsets = map(jnp.asarray, segments(lengths, *query.shape[:2]))
    return dot_product_attention(
        query,
        key,
        value,
        q_seqlen=sizes,
        kv_seqlen=sizes,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=query.shape[-1] ** -0.5,
        mask_type=MaskType.PADDING_CAUSAL if is_causal else MaskType.PADDING,
    )


def _documents() -> Case:
    batch, length, num_heads, size = USUAL
    each = length // 8
    return Case(
        f"8 documents, segment_ids {list(USUAL)} against packed cuDNN",
        lambda: [*heads(USUAL), jnp.tile(jnp.arange(length) // each, (batch, 1))],
        lambda q, k, v, ids: fused(q, k, v, is_causal=True, segment_ids=ids),
        {"cuDNN": lambda q, k, v, _: _cudnn([q, k, v], np.full(8 * batch, each), True)},
        None,
        terms=functools.partial(band_terms, (8 * batch, each, num_heads, size), True),
    )


def _sequences() -> Case:
    """cuDNN sizes its work by the length of a row, so it gets rows as short as they can be."""
    _, longest, *head = PADDED
    offsets = np.concatenate([[0], np.cumsum(LENGTHS)]).astype(np.int32)
    total = int(offsets[-1])
    shape = (-(-total // longest) * longest, *head)

    def theirs(q: jax.Array, k: jax.Array, v: jax.Array, _: jax.Array) -> Any:
        rows = [x.reshape(-1, longest, *head) for x in (q, k, v)]
        return _cudnn(rows, LENGTHS, False).reshape(shape)

    return Case(
        f"packed {list(PADDED)} against packed cuDNN",
        lambda: [*heads(shape, jnp.float16), jnp.asarray(offsets)],
        functools.partial(jax_fused.packed_attention, implementation="cuda"),
        {"cuDNN": theirs},
        None,
        terms=ragged_terms,
        defined_part=lambda array: array[:total],
    )


def cases() -> Iterator[Case]:
    for forward in (_documents(), _sequences()):
        yield from forward_and_train(forward)
