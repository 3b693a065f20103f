"""Attention's options: against what cuDNN needs for the same result, and against our plain call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import jax_fused
import jax_fused.flax
from benchmarks.attention import LENGTHS, USUAL, cudnn, fused
from benchmarks.case import Case, Function, forward_and_train, normal, training

_BATCH, _LENGTH, _HEADS, _SIZE = USUAL
_causal = functools.partial(fused, is_causal=True)


def _with_extras(
    name: str, least: float, extras: Callable[[], Any], ours: Function, theirs: Function
) -> Iterator[Case]:
    """`ours` and `theirs` take the queries, keys and values, then what `extras` makes."""
    return forward_and_train(
        f"{name} {list(USUAL)}",
        lambda: [*(normal(seed, USUAL) for seed in range(3)), extras()],
        ours,
        {"cuDNN": theirs},
        least,
    )


def _ahead() -> jax.Array:
    return jnp.arange(_LENGTH)[:, None] - jnp.arange(_LENGTH)


def _documents(length: int) -> dict[str, jax.Array]:
    ids = jnp.broadcast_to(jnp.arange(_LENGTH) // length, (_BATCH, _LENGTH))
    return {"ids": ids, "mask": (ids[:, None, :, None] == ids[:, None, None, :]) & (_ahead() >= 0)}


def _masks() -> Iterator[Case]:
    def by_mask(attend: Function) -> Function:
        return lambda q, k, v, given: attend(q, k, v, mask=given["mask"])

    def by_ids(q: jax.Array, k: jax.Array, v: jax.Array, given: Any) -> Any:
        return _causal(q, k, v, segment_ids=given["ids"])

    one, eight = (functools.partial(_documents, length) for length in (_LENGTH, 512))
    yield from _with_extras("causal mask", 2.7, one, by_mask(fused), by_mask(cudnn))
    yield from _with_extras("8 documents, mask", 8, eight, by_mask(fused), by_mask(cudnn))
    yield from _with_extras("8 documents, segment_ids", 8, eight, by_ids, by_mask(cudnn))


def _biases() -> Iterator[Case]:
    slopes = jax_fused.alibi_slopes(_HEADS)
    theirs = functools.partial(cudnn, is_causal=True)
    yield from _with_extras(
        "causal ALiBi",
        1.6,
        lambda: (-slopes[None, :, None, None] * _ahead()).astype(jnp.bfloat16),
        lambda q, k, v, _: _causal(q, k, v, alibi_slopes=slopes),
        theirs,
    )
    shape = (1, _HEADS, _LENGTH, _LENGTH)
    yield from _with_extras("causal bias", 1.1, lambda: normal(4, shape), _causal, theirs)


def _packed() -> Iterator[Case]:
    """cuDNN gets the same tokens padded, so its results aren't compared."""
    padded, total = (len(LENGTHS), 512, 16, 64), int(LENGTHS.sum())
    offsets = np.concatenate([[0], np.cumsum(LENGTHS)]).astype(np.int32)

    def arguments(shape: tuple[int, ...], sizes: np.ndarray) -> list[jax.Array]:
        return [*(normal(seed, shape, jnp.float16) for seed in range(3)), jnp.asarray(sizes)]

    def theirs(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> Any:
        return cudnn(q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths)

    return forward_and_train(
        f"packed {list(padded)}",
        functools.partial(arguments, (total, *padded[2:]), offsets),
        functools.partial(jax_fused.packed_attention, implementation="cuda"),
        {"cuDNN": theirs},
        1.1,
        peer_arguments=functools.partial(arguments, padded, LENGTHS),
    )


def _costs() -> Iterator[Case]:
    def arguments() -> list[jax.Array]:
        return [normal(seed, USUAL) for seed in range(3)]

    options: list[tuple[str, float, dict[str, Any]]] = [
        ("sinks", 1.03, {"sinks": normal(4, (_HEADS,), jnp.float32)}),
        ("soft cap", 1.2, {"logits_soft_cap": 30.0}),
        ("dropout", 1.45, {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}),
    ]
    for name, most, option in options:
        yield from forward_and_train(
            f"{name} {list(USUAL)} causal",
            arguments,
            functools.partial(_causal, **option),
            {"default": _causal},
            1 / most,
            peer_arguments=arguments,
        )


def _flax() -> Iterator[Case]:
    def with_cudnn(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array) -> Any:
        return cudnn(query, key, value, mask=mask.astype(bool))

    def layer(attention_fn: Function) -> linen.Module:
        return linen.MultiHeadDotProductAttention(_HEADS, jnp.bfloat16, attention_fn=attention_fn)

    def step(attention_fn: Function) -> Function:
        def apply(params: Any, x: jax.Array) -> Any:
            return layer(attention_fn).apply(params, x, mask=linen.make_causal_mask(x[..., 0]))

        def without_biases(*arguments: Any) -> Any:
            # The key bias has no true gradient, so there is only noise to compare.
            out, (d_params, d_x) = training(apply, 2)(*arguments)
            return out, d_x, [dense["kernel"] for dense in d_params["params"].values()]

        return without_biases

    def arguments() -> list[Any]:
        shape = (_BATCH, _LENGTH, _HEADS * _SIZE)
        x = normal(0, shape)
        return [
            normal(1, shape),
            layer(linen.dot_product_attention).init(jax.random.key(0), x[:1, :8]),
            x,
        ]

    ours = step(jax_fused.flax.dot_product_attention)
    for name, peer, least in (
        ("Flax", linen.dot_product_attention, 2.2),
        ("cuDNN", with_cudnn, 1.5),
    ):
        title = f"Flax layer {list(USUAL)} against {name}, train"
        yield Case(title, arguments, ours, {name: step(peer)}, least, tolerance=0.1)


def cases() -> Iterator[Case]:
    for group in (_masks, _biases, _packed, _costs, _flax):
        yield from group()
