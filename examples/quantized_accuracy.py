"""Measures what `quantized=True` does to a trained model: its attention's errors, and perplexity.

This rounds the heads and the weights as the kernel does, in plain JAX. So it runs on any device,
and with heads of any size.
"""

import argparse
import functools
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from serving.model import Heads, Model, Weights, plain_attention

from jax_fused._attention import smoothing

_MOST_TOKENS = 2048
_TILE = 128
_BITS_OF_TOP = 126  # those of the greatest float8
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def _in_int8(rows: jax.Array, largest: jax.Array) -> jax.Array:
    units = largest / 127
    return units * jnp.rint(rows / jnp.where(units > 0, units, 1))


def _in_float8(x: jax.Array) -> jax.Array:
    """Without the barrier, XLA leaves out both conversions on a GPU."""
    rounded: jax.Array = jax.lax.optimization_barrier(x.astype(jnp.float8_e4m3fn))
    return rounded.astype(jnp.float32)


def _key_sizes(keys: jax.Array) -> jax.Array:
    """A tile's keys share their largest entry if their sizes are alike."""
    own, tiles = abs(keys).max(-1, keepdims=True), jnp.arange(len(keys)) // _TILE
    count = -(-len(keys) // _TILE)
    most, least = (f(own, tiles, count)[tiles] for f in (jax.ops.segment_max, jax.ops.segment_min))
    return jnp.where(most <= 3 * least, most, own)


def _weights(logits: jax.Array) -> jax.Array:
    """A weight's bits in float8 are a multiple of its logit, less the greatest one in its tile."""
    tiles = jnp.arange(logits.shape[-1]) // _TILE
    tops = jax.ops.segment_max(logits.T, tiles, -(-len(tiles) // _TILE))[tiles].T
    bits = jnp.nan_to_num(jnp.rint(_BITS_OF_TOP + 8 * (logits - tops) / math.log(2))).clip(0)
    shares = bits.astype(jnp.uint8).view(jnp.float8_e4m3fn).astype(jnp.float32)
    return shares * jnp.exp(tops - tops.max(-1, keepdims=True))


def rough_attention(heads: Heads) -> jax.Array:
    """A query's product with the keys' mean is left out, as it is the same for all of its keys."""
    length, count, size = heads.query.shape
    made = smoothing.statistics(heads._asdict(), ())
    made |= {"key": heads.key, "value": heads.value}
    x = {name: each.repeat(count // each.shape[1], 1) for name, each in made.items()}
    query = heads.query * x["balances"] / math.sqrt(size)
    key = (x["key"] - x["key_means"]) / x["balances"]
    query, key = _in_int8(query, abs(query).max(-1, keepdims=True)), _in_int8(key, _key_sizes(key))
    units = x["value_units"] * (1 + jnp.arange(length) // _TILE * _GOLDEN_RATIO % 1)[:, None, None]
    values = units * _in_float8((x["value"] - x["value_means"]) / units)
    logits = jnp.where(
        jnp.tri(length, dtype=bool), jnp.einsum("tnh,snh->nts", query, key), -jnp.inf
    )
    weights = _weights(logits)
    shares = weights / weights.sum(-1, keepdims=True)
    return jnp.einsum("nts,snh->tnh", shares, values) + x["value_means"]


@functools.partial(jax.jit, static_argnames=("model", "quantized"))
def read(
    model: Model, weights: Weights, tokens: jax.Array, quantized: bool
) -> tuple[jax.Array, jax.Array]:
    """The perplexity, and the relative error that 8 bits give each layer's heads."""

    def attend(errors: jax.Array, layer: jax.Array, heads: Heads) -> tuple[jax.Array, jax.Array]:
        heads = Heads(*(x.astype(jnp.bfloat16).astype(jnp.float32) for x in heads))
        exact, rough = plain_attention(heads), rough_attention(heads)
        own = jnp.linalg.norm(rough - exact, axis=(0, 2)) / jnp.linalg.norm(exact, axis=(0, 2))
        return errors.at[layer].set(own), rough if quantized else exact

    errors = jnp.zeros((model.layers, model.heads))
    with jax.default_matmul_precision("highest"):
        x, errors = model.transform(weights, tokens, jnp.arange(len(tokens)), attend, errors)
        chances = jax.nn.log_softmax(model.logits(weights.outer, x[:-1]))
    return jnp.exp(-jnp.take_along_axis(chances, tokens[1:, None], -1).mean()), errors


def main(argv: Sequence[str] | None = None) -> None:
    from serving import checkpoint  # Only a real model needs a tokenizer and a hub.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub's name or a folder")
    licence = Path(__file__).parents[1] / "LICENSE"
    parser.add_argument("--text", type=Path, default=licence, help="by default, the licence")
    args = parser.parse_args(argv)
    try:
        text = args.text.read_text("utf-8-sig")
        model, weights, tokenizer = checkpoint.load(args.model, "float32")
    except (OSError, ValueError) as error:
        sys.exit(f"quantized_accuracy.py: can't read {args.text} with {args.model}: {error}")
    tokens = [model.start_token, *tokenizer.encode(text).ids][: min(model.positions, _MOST_TOKENS)]
    if len(tokens) < 2:
        sys.exit(f"quantized_accuracy.py: {args.text} has no text")
    (exact, errors), (rough, _) = (
        read(model, weights, jnp.array(tokens), x) for x in (False, True)
    )
    print(f"{len(tokens)} tokens; perplexity {exact:.4f}, and {rough:.4f} with 8 bits")
    print(f"error of {errors.size} heads: median {np.median(errors):.2%}, worst {errors.max():.2%}")


if __name__ == "__main__":
    main()
