"""Thousands of short sequences, as in Swin's windows and on a video's time axis."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

import jax_fused
from benchmarks.case import Case, Function, Shape, forward_and_train, normal

_XLA: dict[str, Function] = {"XLA": jax.nn.dot_product_attention}


def short_cases(
    name: str,
    shape: Shape,
    min_speedup: float,
    peers: dict[str, Function],
    *,
    keys: int | None = None,
    key_heads: int | None = None,
    has_bias: bool = False,
    has_mask: bool = False,
    **options: Any,
) -> Iterator[Case]:
    """The batch shares the bias, which gets a gradient. Each example has a mask of its own."""
    batch, queries, heads, size = shape
    key_shape = (batch, keys or queries, key_heads or heads, size)
    scores = (queries, key_shape[1])

    def arguments() -> list[jax.Array | None]:
        arrays = [normal(i, own) for i, own in enumerate((shape, key_shape, key_shape))]
        bias = normal(4, (1, heads, *scores)) if has_bias else None
        # Where a row sees no key, the peers give the mean of the values.
        mask = (normal(5, (batch, 1, *scores)) > -1).at[..., 0].set(True) if has_mask else None
        return [*arrays, bias, mask]

    notes = {
        f"{keys} keys": keys,
        f"{key_heads} key heads": key_heads,
        "bias": has_bias,
        "mask": has_mask,
        "causal": options.get("is_causal"),
    }
    forward = Case(
        ", ".join([f"{name} {list(shape)}", *filter(notes.get, notes)]),
        arguments,
        functools.partial(jax_fused.dot_product_attention, **options),
        {name: functools.partial(peer, **options) for name, peer in peers.items()},
        min_speedup,
    )
    return forward_and_train(forward, inputs=3 + has_bias)


def cases() -> Iterator[Case]:
    yield from short_cases("short", (16384, 8, 8, 32), 1.5, _XLA)
    yield from short_cases("short", (8192, 16, 16, 72), 1.5, _XLA)
    yield from short_cases("short", (4096, 49, 4, 32), 2.0, _XLA, has_bias=True)
