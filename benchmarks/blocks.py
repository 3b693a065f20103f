"""The building blocks, against XLA and the copy rate."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jax_fused
from benchmarks.case import Case, normal, training
from jax_fused import reference

MIN_SPEEDUP = 0.95
DRAM_READ_BYTES = 64  # the least that the GPU fetches, so a row that is cut costs whole pieces


def _jax_nn_softmax(
    scores: jax.Array,
    bias: jax.Array | None = None,
    *,
    is_causal: bool = False,
    local_window_size: tuple[int, int] | None = None,
    alibi_slopes: jax.Array | None = None,
) -> jax.Array:
    """What a user would write without this package."""
    queries, keys = scores.shape[-2:]
    ahead = jnp.arange(queries)[:, None] - jnp.arange(keys)
    logits = scores.astype(jnp.float32)
    if bias is not None:
        logits += bias
    if alibi_slopes is not None:
        logits -= alibi_slopes[:, None, None] * abs(ahead)
    if is_causal:
        reach = local_window_size[0] if local_window_size else keys
        logits = jnp.where((ahead >= 0) & (ahead <= reach), logits, -jnp.inf)
    return jax.nn.softmax(logits).astype(scores.dtype)


def _softmax(
    shape: tuple[int, int, int, int], note: str = "", *, masked: bool = False, **options: Any
) -> Iterator[Case]:
    batch, heads, queries, keys = shape
    mask_shape = (batch, 1, queries, keys)

    def arguments() -> list[jax.Array]:
        masks = (
            [jnp.where(normal(2, mask_shape) > 1, -1e4, 0).astype(jnp.bfloat16)] if masked else []
        )
        return [normal(1, shape), *masks]

    seen = np.full(queries, keys)
    if options.get("is_causal"):
        seen = np.minimum(np.arange(queries), options.get("local_window_size", (keys,))[0]) + 1
    visible, written = 2 * batch * heads * int(seen.sum()), 2 * math.prod(shape)
    forward = visible + written + masked * 2 * math.prod(mask_shape)
    train = forward + 2 * visible + written
    # A job this small ends before memory reaches its full rate.
    is_large = written > 2**24
    ours, *peers = (
        functools.partial(softmax, **options)
        for softmax in (jax_fused.masked_softmax, reference.masked_softmax, _jax_nn_softmax)
    )
    named = dict(zip(("reference", "jax.nn"), peers, strict=True))
    name, speedup = f"softmax {list(shape)}{note}", MIN_SPEEDUP if is_large else 1.0
    yield Case(
        f"{name}, forward", arguments, ours, {**named}, speedup, forward if is_large else None
    )
    yield Case(
        f"{name}, train",
        lambda: [normal(3, shape), *arguments()],
        training(ours, 1),
        {name: training(peer, 1) for name, peer in named.items()},
        speedup,
        train if is_large else None,
        tolerance=0.1,  # our backward pass starts from the rounded weights
        mode="train",
    )


def _against_reference(
    name: str,
    function: str,
    arguments: Any,
    needed_bytes: int,
    in_place: bool = False,
    **options: Any,
) -> Case:
    ours, peer = (
        functools.partial(getattr(m, function), **options) for m in (jax_fused, reference)
    )
    return Case(name, arguments, ours, {"reference": peer}, MIN_SPEEDUP, needed_bytes, in_place)


def _split_k(shape: tuple[int, ...]) -> Case:
    return _against_reference(
        f"split-K {list(shape)}",
        "reduce_split_k",
        lambda: [normal(1, shape, jnp.float32), normal(2, shape[1:])],
        4 * math.prod(shape) + 2 * 2 * math.prod(shape[1:]),
        dtype=jnp.bfloat16,
    )


def _dkv_chunks(chunks: int, total: int = 32768, live: int = 30000) -> Case:
    heads = (16, 64)
    return _against_reference(
        f"dK/dV, {chunks} chunks",
        "reduce_dkv_chunks",
        lambda: [
            normal(1, (total, 3, *heads), jnp.float16),
            normal(2, (total, chunks, 2, *heads), jnp.float16),
            jnp.array([0, live // 3, live]),
        ],
        2 * math.prod(heads) * (live * 2 * (chunks + 1) + (total - live) * 3),
        in_place=True,
    )


def _padding(dtype: DTypeLike, narrow: int, wide: int) -> Iterator[Case]:
    rows, kind = (65536, 3, 16), jnp.dtype(dtype)
    fetched = -(-narrow * kind.itemsize // DRAM_READ_BYTES) * DRAM_READ_BYTES
    for verb, before, after in (("pad", narrow, wide), ("unpad", wide, narrow)):
        case = _against_reference(
            f"{verb} {kind} {before} to {after}",
            f"{verb}_heads",
            lambda before=before: [(30 * normal(1, (*rows, before))).astype(kind)],
            math.prod(rows) * (min(before * kind.itemsize, fetched) + after * kind.itemsize),
            size=after,
        )
        kept_bytes = math.prod(rows) * 2 * narrow * kind.itemsize if verb == "unpad" else None
        yield dataclasses.replace(case, kept_bytes=kept_bytes)


def cases() -> Iterator[Case]:
    for batch, length in ((256, 128), (32, 512), (16, 1100), (16, 1371), (2, 4096)):
        yield from _softmax((batch, 16, length, length), " + mask", masked=True)
    yield from _softmax((256, 12, 197, 197))
    square = (4, 16, 2048, 2048)
    yield from _softmax(square, " causal", is_causal=True)
    yield from _softmax(square, " ALiBi", is_causal=True, alibi_slopes=jax_fused.alibi_slopes(16))
    yield from _softmax(square, " window", is_causal=True, local_window_size=(256, 0))
    for shape in ((1, 16, 512, 32768), (1, 1, 2048, 131072), (1, 32, 1, 32768)):
        yield from _softmax(shape)
    yield from map(_split_k, [(4, 4096, 4096), (16, 2048, 2048), (128, 256, 1024), (7, 4097, 1001)])
    yield from map(_dkv_chunks, (2, 3))
    for narrow, wide in ((26, 32), (40, 64), (80, 128)):
        yield from _padding(jnp.float16, narrow, wide)
    yield from _padding(jnp.int8, 26, 32)
