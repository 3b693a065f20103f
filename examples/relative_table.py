"""Trains one layer of attention over a long context, with a learned table of relative positions.

The tokens are random, and the model must name the one that came a fixed distance earlier. It has no
position embedding, so without the table the earlier tokens are a bag in no order, and it can do
little better than guess. The table enters through `score_mod`, which also gives its gradient: no
array of all the scores' biases is ever made.
"""

import argparse
import functools
import math
import re
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_fused
from jax_fused import mods

VOCABULARY = 16
HEADS = 4
# What the options that are left out become.
ON_A_GPU = {"length": 32768, "distance": 1000, "reach": 2048, "head_size": 64, "steps": 150}
ON_A_CPU = {"length": 256, "distance": 40, "reach": 64, "head_size": 16, "steps": 200}

Params = dict[str, jax.Array]


def first_params(key: jax.Array, head_size: int, reach: int) -> Params:
    width = HEADS * head_size
    keys = jax.random.split(key, 3)
    return {
        "embedding": jax.random.normal(keys[0], (VOCABULARY, width)),
        "qkv": jax.random.normal(keys[1], (3, width, HEADS, head_size)) * 0.3 / math.sqrt(width),
        "output": jax.random.normal(keys[2], (HEADS, head_size, VOCABULARY)) / width,
        # The last entry is for the query's own position, and the first for all from `reach` back.
        "table": jnp.zeros((HEADS, reach + 1)),
    }


def predict(params: Params, tokens: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Maps tokens `[T]` to float32 logits `[T, VOCABULARY]`."""
    x = jax.nn.one_hot(tokens, VOCABULARY, dtype=dtype) @ params["embedding"].astype(dtype)
    query, key, value = jnp.einsum("tw,cwnh->ctnh", x, params["qkv"].astype(dtype))
    table = params["table"]
    attended = jax_fused.dot_product_attention(
        query,
        key,
        value,
        is_causal=True,
        score_mod=mods.relative_table(table, left=table.shape[1] - 1),
    )
    return jnp.einsum("tnh,nhv->tv", attended.astype(jnp.float32), params["output"])


def train_step(
    optimizer: optax.GradientTransformation,
    distance: int,
    dtype: jnp.dtype,
    state: tuple[Params, Any],
    tokens: jax.Array,
) -> tuple[tuple[Params, Any], jax.Array, jax.Array]:
    """One update. Returns the new state, the loss in nats a token and the share that is right."""
    params, optimizer_state = state
    targets = tokens[:-distance]

    def loss_of(params: Params) -> tuple[jax.Array, jax.Array]:
        logits = predict(params, tokens, dtype)[distance:]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
        return loss, jnp.mean(logits.argmax(-1) == targets)

    (loss, accuracy), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    return (optax.apply_updates(params, updates), optimizer_state), loss, accuracy


def make_optimizer(*, freeze_table: bool) -> optax.GradientTransformation:
    # One key must come to outweigh thousands, so its entry has far to go and takes larger steps.
    return optax.partition(
        {
            "weights": optax.adam(1e-3, b2=0.95),
            "table": optax.set_to_zero() if freeze_table else optax.adam(0.2, b2=0.95),
        },
        lambda params: {name: "table" if name == "table" else "weights" for name in params},
    )


def describe_table(table: np.ndarray) -> None:
    print(f"{'head':>4} {'favourite distance':>19} {'its bias':>9} {'next best':>10}")
    for head, by_distance in enumerate(table[:, ::-1]):
        best, second = np.argsort(-by_distance, kind="stable")[:2]
        print(f"{head:4} {best:19} {by_distance[best]:9.2f} {by_distance[second]:10.2f}")


def parse_arguments(argv: Sequence[str] | None, defaults: dict[str, int]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--length", type=int, help="tokens in the sequence")
    add("--distance", type=int, help="how far back the answer lies")
    add("--reach", type=int, help="how many distances have an entry of their own in the table")
    add("--head-size", type=int, help=f"features of each of the {HEADS} heads")
    add("--steps", type=int, help="updates")
    add("--seed", type=int, default=0, help="of the weights and the tokens")
    add("--freeze-table", action="store_true", help="keep the table at zero, as a control")
    parser.set_defaults(**defaults)
    args = parser.parse_args(argv)
    for name in defaults:
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be positive, not {getattr(args, name)}")
    for name in ("length", "reach"):
        if args.distance >= getattr(args, name):
            parser.error(
                f"--distance {args.distance} must be less than --{name} {getattr(args, name)}"
            )
    if not 0 <= args.seed < 2**32:
        parser.error(f"--seed must be from 0 to 2**32 - 1, not {args.seed}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    (device,) = jnp.zeros(()).devices()
    is_gpu = device.platform == "gpu"
    args = parse_arguments(argv, ON_A_GPU if is_gpu else ON_A_CPU)
    dtype = jnp.dtype(jnp.bfloat16 if is_gpu else jnp.float32)
    optimizer = make_optimizer(freeze_table=args.freeze_table)
    print(f"task: name the token {args.distance:,} places back, in {args.length:,} tokens")
    print(f"device: {device.device_kind}, {dtype}")
    gibibytes = HEADS * args.length**2 * 4 / 2**30
    print(f"table: {HEADS} x {args.reach + 1:,}, in place of a float32 bias of {gibibytes:.3g} GiB")

    @jax.jit
    def first_state() -> tuple[Params, Any]:
        params = first_params(jax.random.key(np.uint32(args.seed)), args.head_size, args.reach)
        return params, optimizer.init(params)

    state = first_state()
    update = functools.partial(train_step, optimizer, args.distance, dtype)
    tokens_type = jax.ShapeDtypeStruct((args.length,), jnp.int32)
    step = jax.jit(update, donate_argnums=0).lower(state, tokens_type).compile()
    # Read from the step itself, so that the report can't differ from what runs.
    kernels = sorted(set(re.findall(r'custom_call_target="(jax_fused_\w+)', step.as_text() or "")))
    print(f"implementation: {', '.join(kernels) or 'plain JAX, no CUDA kernel'}")

    print(f"{'step':>5} {'loss':>8} {'right':>7}   (guessing loses {math.log(VOCABULARY):.4f})")
    rng, seconds = np.random.default_rng(args.seed), []
    for number in range(1, args.steps + 1):
        tokens = rng.integers(VOCABULARY, size=args.length, dtype=np.int32)
        start = time.perf_counter()
        state, loss, accuracy = jax.block_until_ready(step(state, tokens))
        seconds.append(time.perf_counter() - start)
        if number in (1, args.steps) or number % max(args.steps // 10, 1) == 0:
            print(f"{number:5} {float(loss):8.4f} {float(accuracy):7.1%}", flush=True)
    print(f"median step: {1e3 * statistics.median(seconds):.2f} ms")
    describe_table(np.asarray(state[0]["table"]))


if __name__ == "__main__":
    main()
