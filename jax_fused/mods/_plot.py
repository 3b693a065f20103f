"""Draws a rule."""

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention.rules import bounds, trace
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.evaluate import Evaluator
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.interpret import Interpreter
from jax_fused._attention.rules.trace import MaskMod, ScoreMod
from jax_fused._core import checks, logits, static_sizes
from jax_fused._core.static_sizes import Sizes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PIXELS = 512  # along each side
_MOST_SAMPLES = 8  # along each side of a pixel
_MOST_ON_A_GRID = 2**24


def plot(
    queries: Sizes,
    keys: int | None = None,
    *,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    batch: int = 0,
    head: int = 0,
    query_offset: int = 0,
    score: float = 0.0,
    query: Sizes | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draws one head of one example, with a row for each query and a column for each key.

    A mask alone is dark where keys are visible. With `score_mod` the colour is the logit, and
    hidden keys are blank. Beyond 512 positions a pixel shows the mean of those that it covers, and
    beyond 4,096 the mean of a sample of them, so any length takes the same time and memory.

    Given a grid, it draws one query's keys where they lie, and a video's frames side by side.

    Args:
      queries: how many there are, or the one to three sizes of a grid in row-major order.
      keys: how many there are, by default as many as the queries.
      mask_mod: as for `dot_product_attention`.
      score_mod: as for `dot_product_attention`.
      batch: the example to draw.
      head: the head to draw.
      query_offset: the position of the first query.
      score: what `score_mod` is given for every score.
      query: on a grid, the coordinates of the query to draw, by default the middle.
      ax: matplotlib's axes to draw on, by default those of a new figure.

    Returns:
      The axes.
    """
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError(
            "jax_fused.mods.plot needs matplotlib: pip install 'jax-fused[plot]'"
        ) from error
    first = static_sizes.one("query_offset", query_offset, least=-logits.MAX_OFFSET)
    shape = static_sizes.grid(queries, "queries") if isinstance(queries, tuple | list) else None
    if shape is None:
        if query is not None:
            raise ValueError(f"query is a place on a grid, so queries must be one, got {queries!r}")
        rows = _Side(static_sizes.one("queries", queries))
        columns = rows if keys is None else _Side(static_sizes.one("keys", keys))
    else:
        if keys is not None or first:
            raise ValueError(f"keys and query_offset must be left out for the grid {shape}")
        first = _position(query, shape)
        rows, columns = _Side(1), _Side(math.prod(shape), _MOST_ON_A_GRID)
    inputs = {
        "b": jnp.int32(static_sizes.one("batch", batch, least=0)),
        "h": jnp.int32(static_sizes.one("head", head, least=0)),
        "score": jnp.float32(checks.number("score", score)),
    }
    if mask_mod is None and score_mod is None:
        raise TypeError("plot needs mask_mod, score_mod or both")
    if not (ax is None or isinstance(ax, Axes)):
        raise TypeError(f"ax must be one of matplotlib's Axes, got {type(ax).__name__}")

    seen, sums = _pixels(mask_mod, score_mod, inputs, first, rows, columns)
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(layout="constrained")
    style: dict[str, Any] = {}
    if score_mod is None:
        image = seen / np.outer(rows.exists.sum(1), columns.exists.sum(1))
        style = {"cmap": "Blues", "vmin": 0, "vmax": 1}
    else:
        image = np.ma.masked_where(seen == 0, sums / np.maximum(seen, 1))
    if shape is None:
        _draw_scores(ax, image, style, first, rows, columns)
    else:
        _draw_grid(ax, image[0], style, first, shape)
    if score_mod is not None:
        ax.figure.colorbar(ax.images[-1], ax=ax, label="logit")
    return ax


def _position(query: Sizes | None, shape: tuple[int, ...]) -> int:
    if math.prod(shape) > _MOST_ON_A_GRID:
        raise ValueError(f"queries must be a grid of at most {_MOST_ON_A_GRID}, got {shape}")
    at = [size // 2 for size in shape] if query is None else np.atleast_1d(query).tolist()
    pairs = zip(at, shape, strict=False)
    if len(at) != len(shape) or not all(
        checks.is_integer(n) and 0 <= n < size for n, size in pairs
    ):
        raise ValueError(f"query must be integer coordinates on the grid {shape}, got {query!r}")
    return int(np.ravel_multi_index(at, shape))


def _draw_scores(
    ax: "Axes",
    image: np.ndarray,
    style: dict[str, Any],
    first: int,
    rows: "_Side",
    columns: "_Side",
) -> None:
    top = first - 0.5
    ax.imshow(
        image,
        extent=(-0.5, columns.covered - 0.5, top + rows.covered, top),
        aspect="equal" if 1 / 4 <= rows.length / columns.length <= 4 else "auto",
        **style,
    )
    limits = {"xlim": (-0.5, columns.length - 0.5), "ylim": (top + rows.length, top)}
    ax.set(xlabel="key", ylabel="query", **limits)
    ax.locator_params(integer=True)


def _draw_grid(
    ax: "Axes", keys: np.ndarray, style: dict[str, Any], query: int, shape: tuple[int, ...]
) -> None:
    """The frames fill a sheet that is about square, with lines between them."""
    frames, height, width = (1, 1, *shape)[-3:]
    across = min(math.ceil(math.sqrt(frames * height / width)), frames)
    frame, row, column = np.indices((frames, height, width)).reshape(3, -1)
    y, x = frame // across * (height + 1) + row, frame % across * (width + 1) + column
    sheet = np.ma.masked_array(np.zeros((y.max() + 1, x.max() + 1)), mask=True)
    sheet[y, x] = keys
    ax.imshow(sheet, aspect="equal" if height > 1 else "auto", **style)
    ax.plot(x[query], y[query], "s", color="red", markersize=4)
    if frames > 1:
        for gap in range(height, sheet.shape[0], height + 1):
            ax.axhline(gap, color="grey", linewidth=0.5)
        for gap in range(width, sheet.shape[1], width + 1):
            ax.axvline(gap, color="grey", linewidth=0.5)
        ax.set(xlabel="frames, in reading order", xticks=[], yticks=[])
    else:
        ax.set(xlabel="column", ylabel="row")
        ax.locator_params(integer=True)


class _Side:
    """The positions `[pixels, samples]` that are evaluated along one side of the picture."""

    def __init__(self, length: int, most_pixels: int = _MOST_PIXELS) -> None:
        width = -(-length // most_pixels)
        starts = np.arange(0, length, width)[:, None]
        if width <= _MOST_SAMPLES:
            positions = starts + np.arange(width)
        else:
            # Evenly spaced samples would fall in step with a dilation or a grid's rows.
            shares = np.random.default_rng(0).random((len(starts), _MOST_SAMPLES))
            positions = starts + (shares * np.minimum(width, length - starts)).astype(int)
        self.length = length
        self.positions = positions.astype(np.int32)
        self.exists = self.positions < length
        self.covered = len(starts) * width


def _pixels(
    mask_mod: MaskMod | None,
    score_mod: ScoreMod | None,
    inputs: dict[str, jax.Array],
    first: int,
    rows: _Side,
    columns: _Side,
) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel, how many of its samples are visible, and the sum of their logits."""
    # Calling the functions directly would give JAX's reads, some of which fill and don't clamp.
    interpreter = Interpreter()
    mask, logit = e.const(True, e.BOOL), e.input_node("score", e.FLOAT32)
    if mask_mod is not None:
        mask = trace.mask_rule(interpreter, mask_mod)
    if score_mod is not None:
        logit = trace.score_rule(interpreter, score_mod, logit)
    positions = bounds.Positions((first, first + rows.length), columns.length)
    bounds.check_counts(interpreter.bounds, int(inputs["b"]) + 1, int(inputs["h"]) + 1, positions)

    @jax.jit
    def of_all_rows(arrays: list[jax.Array]) -> Any:
        def of_row(row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            i, exists = (x[:, None, None] for x in row)
            known = inputs | {"i": first + i, "j": jnp.asarray(columns.positions[None])}
            known = {name: checks.with_rank(x, 3) for name, x in known.items()}
            evaluate = Evaluator(
                lambda node: arrays[node.param[0]] if node.op == "array" else known[node.param],
                _read,
            )
            z = evaluate(logit)
            visible = exists & columns.exists[None] & evaluate(mask) & ~(z <= logits.HIDING_BIAS)
            return visible.sum((0, 2)), jnp.where(visible, z, 0).sum((0, 2))

        return jax.lax.map(of_row, (rows.positions, rows.exists))

    seen, sums = of_all_rows(interpreter.arrays)
    return np.asarray(seen), np.asarray(sums)


def _read(evaluate: Evaluator, node: Node) -> jax.Array:
    array, *indices = map(evaluate, node.args)
    if not array.size:
        return jnp.zeros((), array.dtype)
    pairs = zip(indices, array.shape, strict=True)
    return array[tuple(jnp.clip(index, 0, length - 1) for index, length in pairs)]
