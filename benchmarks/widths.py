"""Eight bits, float32, and the paths that are furthest from the card's limits."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from benchmarks.attention import cudnn, fused
from benchmarks.case import Case, Shape, band_terms, forward_and_train, heads, normal


def quantized(shape: Shape, key_heads: int, is_causal: bool, least: float | None) -> Case:
    key_shape = (*shape[:2], key_heads, shape[3])
    return Case(
        f"width quantized {list(shape)}{' causal' * is_causal}, {key_heads} key heads",
        lambda: [normal(0, shape), *heads(key_shape)[1:]],
        functools.partial(fused, is_causal=is_causal, quantized=True),
        {"cuDNN": functools.partial(cudnn, is_causal=is_causal)},
        least,
        tolerance=0.15,  # It holds the worst entry of all, where the promise is 6% of the norm.
        extra_peers={"ours in bfloat16": functools.partial(fused, is_causal=is_causal)},
        terms=functools.partial(band_terms, shape, is_causal),
    )


def float32(shape: Shape) -> Iterator[Case]:
    causal = functools.partial(fused, is_causal=True)
    forward = Case(
        f"width float32 {list(shape)} causal",
        functools.partial(heads, shape, jnp.float32),
        causal,
        {"ours in bfloat16": causal},
        0.36,
        peer_arguments=functools.partial(heads, shape),
        terms=functools.partial(band_terms, shape, True),
    )
    return forward_and_train(forward)


def against_cudnn(shape: Shape, is_causal: bool, least: float) -> Iterator[Case]:
    forward = Case(
        f"width {list(shape)}{' causal' * is_causal}",
        functools.partial(heads, shape),
        functools.partial(fused, is_causal=is_causal),
        {"cuDNN": functools.partial(cudnn, is_causal=is_causal)},
        least,
        terms=functools.partial(band_terms, shape, is_causal),
    )
    return forward_and_train(forward)


def short_packed(count: int, long: int, least: float | None) -> Iterator[Case]:
    """The peer moves as many arrays as the pass must, so the speed-up is a share of its rate."""
    lengths = np.random.default_rng(0).integers(5, 61, count)
    lengths[:long] = 1000
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    shape = (int(offsets[-1]), 8, 64)

    def copies(arrays: int) -> dict[str, Any]:
        words = (arrays // 2 * int(np.prod(shape)) // 2,)
        return {
            "peers": {"a copy": jnp.invert},
            "peer_arguments": lambda: [jax.random.bits(jax.random.key(0), words, jnp.uint32)],
        }

    attend = functools.partial(jax_fused.packed_attention, implementation="cuda")
    name = f"width {count} packed sequences of 5 to 60" + f", {long} of them of 1000" * (long > 0)
    plain = Case(name, lambda: [*heads(shape), jnp.asarray(offsets)], attend, {}, least)
    for case, arrays in zip(forward_and_train(plain), (4, 12), strict=True):
        yield dataclasses.replace(case, **copies(arrays))


def cases() -> Iterator[Case]:
    yield quantized((1, 32768, 12, 128), 12, False, 1.35)
    yield quantized((2, 16384, 32, 128), 8, True, 1.35)
    for shape in ((4, 4096, 16, 128), (8, 1024, 12, 64)):
        yield from float32(shape)
    yield from against_cudnn((1, 32768, 12, 128), False, 1.05)
    _, train = against_cudnn((4, 4096, 8, 256), True, 1.15)
    yield train
    yield from short_packed(4096, 0, 0.55)
    yield from short_packed(4096, 8, None)
