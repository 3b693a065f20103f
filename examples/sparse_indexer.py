"""Trains one layer of sparse attention, and the indexer that chooses its keys.

Each token has a random name and a digit, and asks for the digit of an earlier token by its name.
Attention sees only the few keys that the indexer picks, so the model can do little better than
guess until the indexer finds the token that was asked for. The indexer learns, as in DeepSeek V3.2,
to predict the weights that attention gives to the keys that it chose. No `T x S` array is made.
"""

import argparse
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jax_fused

DIGITS = 10
NAME_SIZE = 24
WIDTH = 2 * NAME_SIZE + DIGITS
HEADS = 4
HEAD_SIZE = 32

Params = dict[str, jax.Array]


class Batch(NamedTuple):
    features: np.ndarray  # [B, T, WIDTH]: a token's name, the name that it asks for, and its digit
    asked: np.ndarray  # [B, T]: the position of the token with that name
    answers: np.ndarray  # [B, T]: that token's digit


class Report(NamedTuple):
    loss: jax.Array
    indexer_loss: jax.Array
    right: jax.Array  # the share of the answers
    found: jax.Array  # the share of the lists that hold the token that was asked for
    chosen: jax.Array  # [T, count]: the first example's lists


def draw_batch(rng: np.random.Generator, size: int, length: int) -> Batch:
    names = rng.standard_normal((size, length, NAME_SIZE), np.float32)
    digits = rng.integers(DIGITS, size=(size, length), dtype=np.int32)
    asked = rng.integers(np.arange(length) + 1, size=(size, length), dtype=np.int32)
    example = np.arange(size)[:, None]
    parts = names, names[example, asked], np.eye(DIGITS, dtype=np.float32)[digits]
    return Batch(np.concatenate(parts, -1), asked, digits[example, asked])


def first_params(key: jax.Array) -> Params:
    shapes = {
        **dict.fromkeys(("query", "index_query"), (WIDTH, HEADS, HEAD_SIZE)),
        **dict.fromkeys(("key", "value", "index_key"), (WIDTH, 1, HEAD_SIZE)),
        "output": (HEADS * HEAD_SIZE, DIGITS),
    }
    keys = jax.random.split(key, len(shapes))
    return {"index_weights": jnp.full(HEADS, (HEADS * HEAD_SIZE) ** -0.5)} | {
        name: 0.3 * jax.random.normal(own, shape) / math.sqrt(shape[0])
        for own, (name, shape) in zip(keys, shapes.items(), strict=True)
    }


def indexer_loss(scores: jax.Array, key_weights: jax.Array) -> jax.Array:
    """How far the indexer's softmax over its chosen keys is from attention's, in nats."""
    is_key = scores > -jnp.inf
    predicted = jnp.where(is_key, jax.nn.log_softmax(scores, where=is_key), 0)
    wanted = key_weights / key_weights.sum(-1, keepdims=True)
    loss: jax.Array = optax.losses.kl_divergence(predicted, wanted).mean()
    return loss


def losses(params: Params, batch: Batch, count: int) -> tuple[jax.Array, Report]:
    def heads(name: str) -> jax.Array:
        return jnp.einsum("btw,wnh->btnh", batch.features, params[name])

    weights = jnp.broadcast_to(params["index_weights"], (*batch.asked.shape, HEADS))
    chosen, scores = jax_fused.top_keys(
        heads("index_query"), heads("index_key"), count, weights=weights, is_causal=True
    )
    attended, key_weights = jax_fused.dot_product_attention(
        heads("query"), heads("key"), heads("value"), key_indices=chosen, return_key_weights=True
    )
    logits = jax.lax.collapse(attended, 2) @ params["output"]
    report = Report(
        optax.softmax_cross_entropy_with_integer_labels(logits, batch.answers).mean(),
        indexer_loss(scores, key_weights),
        jnp.mean(logits.argmax(-1) == batch.answers),
        jnp.mean((chosen[:, :, 0] == batch.asked[..., None]).any(-1)),
        chosen[0, :, 0],
    )
    # The lists and the weights have no gradient, so each loss trains only its own part.
    return report.loss + report.indexer_loss, report


def train_step(
    optimizer: optax.GradientTransformation, count: int, state: tuple[Params, Any], batch: Batch
) -> tuple[tuple[Params, Any], Report]:
    params, optimizer_state = state
    grads, report = jax.grad(losses, has_aux=True)(params, batch, count)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    return (optax.apply_updates(params, updates), optimizer_state), report


def plot(reports: Sequence[Report], asked: Sequence[np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    curves, *maps = figure.subplots(1, 3)
    steps = range(1, len(reports) + 1)
    curves.plot(steps, [report.loss for report in reports], label="the answers")
    curves.plot(steps, [report.indexer_loss for report in reports], label="the indexer")
    curves.set(xlabel="step", ylabel="loss (nats)", yscale="log")
    curves.legend()
    for axes, at, title in zip(maps, (0, -1), ("first", "last"), strict=True):
        chosen = np.asarray(reports[at].chosen)
        queries, entries = np.nonzero(chosen >= 0)
        axes.plot(chosen[queries, entries], queries, ".", color="silver", ms=2, label="chosen")
        is_found = (chosen == asked[at][:, None]).any(-1)
        for label, rows, colour in (("found", is_found, "C2"), ("missed", ~is_found, "C3")):
            axes.plot(asked[at][rows], np.flatnonzero(rows), ".", color=colour, label=label)
        axes.set(title=f"the {title} step's lists", xlabel="key", ylabel="query")
        axes.invert_yaxis()
        axes.legend(loc="upper right")
    figure.savefig(path)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--length", type=int, default=512, help="tokens in a sequence")
    add("--count", type=int, default=8, help="keys that each query attends to")
    add("--batch-size", type=int, default=4, help="sequences in a step")
    add("--steps", type=int, default=400, help="updates")
    add("--seed", type=int, default=0, help="of the weights and the tokens")
    add("--freeze-indexer", action="store_true", help="keep its first weights, as a control")
    add("--plot", type=Path, default=Path("indexer.png"), help="for the losses and the lists")
    args = parser.parse_args(argv)
    for name in ("length", "count", "batch_size", "steps"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be positive, not {getattr(args, name)}")
    if args.seed < 0:
        parser.error(f"--seed must not be negative, not {args.seed}")
    if args.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir():
        parser.error(f"--plot must name a .png, .svg or .pdf file in a folder, not {args.plot}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    rng, adam = np.random.default_rng(args.seed), optax.adam(5e-3, b2=0.95)
    optimizer = optax.partition(
        {True: optax.set_to_zero() if args.freeze_indexer else adam, False: adam},
        lambda params: {name: name.startswith("index_") for name in params},
    )

    @jax.jit
    def first_state(seed: np.uint32) -> tuple[Params, Any]:
        params = first_params(jax.random.key(seed))
        return params, optimizer.init(params)

    state = first_state(rng.integers(2**32, dtype=np.uint32))
    step = jax.jit(functools.partial(train_step, optimizer, args.count), donate_argnums=0)
    print(f"task: find one of up to {args.length:,} tokens, with {args.count} keys a query")
    print(f"{'step':>5} {'loss':>8} {'indexer':>8} {'found':>7} {'right':>7}")
    reports, asked = [], []
    for number in range(1, args.steps + 1):
        batch = draw_batch(rng, args.batch_size, args.length)
        state, report = step(state, batch)
        reports.append(report := jax.device_get(report))
        asked.append(batch.asked[0])
        if number in (1, args.steps) or number % max(args.steps // 10, 1) == 0:
            shares = f"{report.found:7.1%} {report.right:7.1%}"
            print(f"{number:5} {report.loss:8.4f} {report.indexer_loss:8.4f} {shares}", flush=True)
    plot(reports, asked, args.plot)
    print(f"plot: {args.plot}")


if __name__ == "__main__":
    main()
