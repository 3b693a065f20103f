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
from benchmarks import rule_set
from benchmarks.attention import LENGTHS, PADDED, cudnn, fused, ragged_terms
from benchmarks.case import (
    USUAL,
    Case,
    Function,
    band_terms,
    forward_and_train,
    heads,
    normal,
    training,
)

UNEQUAL_WORK = (
    "Unequal work in our favour: cuDNN computes the bias's gradient unasked, and we don't. "
    'See "causal bias and its gradient".'
)

_BATCH, _LENGTH, _HEADS, _SIZE = USUAL
_causal = functools.partial(fused, is_causal=True)
_causal_terms = functools.partial(band_terms, USUAL, is_causal=True)


def _with_operand(
    name: str,
    least: float | None,
    operand: Callable[[], Any],
    ours: Function,
    theirs: Function,
    terms: Callable[[], int] = _causal_terms,
    **more: Any,
) -> Case:
    """`ours` and `theirs` take the queries, keys and values, then what `operand` makes."""
    return Case(
        f"{name} {list(USUAL)}",
        lambda: [*heads(USUAL), operand()],
        ours,
        {"cuDNN": theirs},
        least,
        terms=terms,
        **more,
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
    theirs, rule = by_mask(cudnn), rule_set.CAUSAL.name
    yield from forward_and_train(
        _with_operand("causal mask", 2.7, one, by_mask(fused), theirs, flex_rule=rule)
    )
    terms = functools.partial(band_terms, (8 * _BATCH, 512, _HEADS, _SIZE), is_causal=True)
    rule = rule_set.EIGHT_DOCUMENTS.name
    for form, ours in (("mask", by_mask(fused)), ("segment_ids", by_ids)):
        yield from forward_and_train(
            _with_operand(f"8 documents, {form}", 8, eight, ours, theirs, terms, flex_rule=rule)
        )


def _biases() -> Iterator[Case]:
    slopes = jax_fused.alibi_slopes(_HEADS)
    theirs = functools.partial(cudnn, is_causal=True)
    alibi = _with_operand(
        "causal ALiBi",
        1.6,
        lambda: (-slopes[None, :, None, None] * _ahead()).astype(jnp.bfloat16),
        lambda q, k, v, _: _causal(q, k, v, alibi_slopes=slopes),
        theirs,
        flex_rule=rule_set.ALIBI.name,
    )
    shape = (1, _HEADS, _LENGTH, _LENGTH)
    bias = functools.partial(normal, 4, shape)
    for forward in (alibi, _with_operand("causal bias", 1.1, bias, _causal, theirs)):
        yield from forward_and_train(forward, note=UNEQUAL_WORK)
    equal = _with_operand(
        "causal bias and its gradient",
        1.2,
        bias,
        _causal,
        theirs,
        # cuDNN skips hidden tiles, so their part of the bias's gradient is not compared.
        defined_part=lambda array: jnp.tril(array) if array.shape == shape else array,
    )
    _, train = forward_and_train(equal, inputs=4)
    yield train


def _packed() -> Iterator[Case]:
    """cuDNN gets the same tokens padded, so its results aren't compared."""
    offsets = np.concatenate([[0], np.cumsum(LENGTHS)]).astype(np.int32)

    def arguments(shape: tuple[int, ...], sizes: np.ndarray) -> list[jax.Array]:
        return [*heads(shape, jnp.float16), jnp.asarray(sizes)]

    def theirs(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> Any:
        return cudnn(q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths)

    forward = Case(
        f"packed {list(PADDED)}",
        functools.partial(arguments, (int(offsets[-1]), *PADDED[2:]), offsets),
        functools.partial(jax_fused.packed_attention, implementation="cuda"),
        {"cuDNN": theirs},
        1.1,
        peer_arguments=functools.partial(arguments, PADDED, LENGTHS),
        terms=ragged_terms,
    )
    return forward_and_train(forward)


def _cost(
    name: str, most: float | None, flex_rule: str | None = None, **option: Any
) -> Iterator[Case]:
    arguments = functools.partial(heads, USUAL)
    forward = Case(
        f"{name} {list(USUAL)} causal",
        arguments,
        functools.partial(_causal, **option),
        {"default": _causal},
        most and 1 / most,
        peer_arguments=arguments,
        terms=_causal_terms,
        flex_rule=flex_rule,
    )
    return forward_and_train(forward)


def _costs() -> Iterator[Case]:
    yield from _cost("sinks", 1.03, sinks=normal(4, (_HEADS,), jnp.float32))
    # The logits are standard normal: far under half of the first cap, and often past the second.
    yield from _cost("soft cap", 1.2, rule_set.SOFT_CAP.name, logits_soft_cap=30.0)
    yield from _cost("soft cap that the logits reach", None, logits_soft_cap=2.0)
    yield from _cost("dropout", 1.45, dropout_rate=0.1, dropout_rng=jax.random.key(0))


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
        yield Case(title, arguments, ours, {name: step(peer)}, least, tolerance=0.1, mode="train")


def cases() -> Iterator[Case]:
    for group in (_masks, _biases, _packed, _costs, _flax):
        yield from group()
