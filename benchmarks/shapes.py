"""The shapes of models other than a plain language model: other heads, biases and lengths."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.attention import cudnn, fused
from benchmarks.case import (
    COTANGENT_SEED,
    Case,
    Function,
    Shape,
    band_terms,
    forward_and_train,
    heads,
    normal,
)


def _cudnn_with_narrower_values(query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
    # This module is private to JAX. Importing it here lets a change in it fail only these rows.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    scale = query.shape[-1] ** -0.5
    return dot_product_attention(query, key, value, scale=scale, mask_type=MaskType.CAUSAL)


def _causal_heads(
    shape: Shape, key_heads: int, value_size: int, peers: dict[str, Function], least: float
) -> Iterator[Case]:
    batch, length, num_heads, size = shape

    def arguments() -> list[jax.Array]:
        rows = (batch, length, key_heads)
        return [normal(0, shape), normal(1, (*rows, size)), normal(2, (*rows, value_size))]

    def with_cotangent() -> list[jax.Array]:
        return [normal(COTANGENT_SEED, (*shape[:3], value_size)), *arguments()]

    forward = Case(
        f"shape {list(shape)} causal, {key_heads} key heads, values of {value_size}",
        arguments,
        functools.partial(fused, is_causal=True),
        peers,
        least,
        terms=lambda: band_terms((batch, length, num_heads, (size + value_size) // 2), True),
    )
    return forward_and_train(forward, arguments=with_cotangent)


def _learned_bias(shape: Shape, least: float) -> Iterator[Case]:
    _, length, num_heads, _ = shape
    forward = Case(
        f"shape {list(shape)}, a shared bias and its gradient",
        lambda: [*heads(shape), normal(4, (1, num_heads, length, length))],
        fused,
        {"cuDNN": cudnn},
        least,
        terms=functools.partial(band_terms, shape),
    )
    return forward_and_train(forward, inputs=4)


def _plain(shape: Shape, least: float) -> Iterator[Case]:
    arguments, terms = functools.partial(heads, shape), functools.partial(band_terms, shape)
    forward = Case(f"shape {list(shape)}", arguments, fused, {"cuDNN": cudnn}, least, terms=terms)
    return forward_and_train(forward)


def _few_queries(batch: int, queries: int, keys: int) -> Case:
    return Case(
        f"shape {batch} x {queries} queries over {keys} keys",
        lambda: [normal(seed, (batch, n, 8, 64)) for seed, n in enumerate((queries, keys, keys))],
        fused,
        {"cuDNN": cudnn},
        2.0,
        terms=lambda: batch * 8 * queries * keys * 64,
    )


def cases() -> Iterator[Case]:
    latent: dict[str, Function] = {"cuDNN": _cudnn_with_narrower_values}
    yield from _causal_heads((2, 4096, 32, 192), 32, 128, latent, 1.0)
    xla: Function = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    yield from _causal_heads((2, 4096, 8, 512), 2, 512, {"XLA": xla}, 1.4)
    yield from _learned_bias((768, 768, 4, 32), 1.5)
    yield from _learned_bias((16, 1024, 12, 64), 1.2)
    for shape in ((32, 512, 32, 64), (4, 4096, 32, 64), (16, 1370, 16, 64)):
        yield next(_plain(shape, 1.0))
    yield from forward_and_train(_few_queries(1, 256, 65536))
    ordered = _few_queries(8, 256, 16384)
    yield from forward_and_train(
        dataclasses.replace(
            ordered,
            name=f"{ordered.name}, reproducible",
            ours=functools.partial(fused, reproducible=True),
            peers={"default": fused},
            min_speedup=1 / 1.5,
        )
    )
    yield from _plain((1, 128, 12, 64), 0.9)
