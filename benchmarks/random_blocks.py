"""The functions around attention, on seeded shapes that nobody has tuned to, against XLA."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_fused
from benchmarks.case import Case, forward_and_train, normal
from benchmarks.chance import Chance
from benchmarks.pages import shuffled_tables
from benchmarks.sweep import MIN_SPEEDUP
from jax_fused import reference

COUNT = 36
_MOST_ENTRIES = 2**27


@dataclasses.dataclass(frozen=True)
class Draw:
    """A call of a function. The sizes' product bounds its memory."""

    sizes: tuple[int, ...]
    arguments: Callable[[], list[Any]]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_trained: bool = False
    in_place: bool = False
    joined: Callable[[Any], Any] = lambda result: result


def _heads(random: Chance) -> tuple[int, int]:
    return random.one_of(1, 2, 4, 8, 12, 16, 32), random.one_of(32, 40, 64, 80, 96, 128, 256)


def _masked_softmax(random: Chance, dtype: str) -> Draw:
    keys = random.spread(4, 50000, random.one_of(1, 8, 128))
    queries = random.one_of(keys, keys, random.spread(1, 4096))
    shape = (random.spread(1, 512), _heads(random)[0], queries, keys)
    shapes = [shape, (shape[0], 1, queries, keys)][: random.one_of(1, 2)]
    options = random.one_of({}, {"is_causal": True})
    return Draw(shape, lambda: [normal(*own, dtype) for own in enumerate(shapes)], options, True)


def _norm_rope(random: Chance, dtype: str) -> Draw:
    shape = (random.spread(1, 256), random.spread(1, 16384), *_heads(random))

    def arguments() -> list[Any]:
        angles = normal(1, (shape[1], shape[3] // 2), jnp.float32)
        weight = 1 + normal(2, shape[3:], jnp.float32) / 8
        return [normal(0, shape, dtype), (jnp.cos(angles), jnp.sin(angles)), weight]

    return Draw(shape, arguments, random.one_of({}, {"interleaved": True}), True)


def _merge_attention(random: Chance, dtype: str) -> Draw:
    shape = (random.spread(2, 32), random.spread(1, 65536), *_heads(random))
    return Draw(shape, lambda: [normal(0, shape, dtype), normal(1, shape[:-1], jnp.float32)])


def _reduce_split_k(random: Chance, dtype: str) -> Draw:
    shape = (random.spread(2, 128), random.spread(1, 8192), random.spread(8, 8192))
    return Draw(shape, lambda: [normal(0, shape, jnp.float32)], {"dtype": dtype})


def _reduce_dkv_chunks(random: Chance, dtype: str) -> Draw:
    total, chunks, heads = random.spread(16, 65536), random.one_of(2, 3), _heads(random)

    def arguments() -> list[Any]:
        shapes = (total, 3, *heads), (total, chunks, 2, *heads)
        offsets = jnp.array([0, total // 3, total - total // 8])
        return [*(normal(*own, dtype) for own in enumerate(shapes)), offsets]

    return Draw((total, chunks, 2, *heads), arguments, in_place=True)


def _resized(random: Chance, dtype: str, widens: bool) -> Draw:
    rows, narrow = (random.spread(1, 2**18), _heads(random)[0]), random.spread(9, 250)
    sizes = [narrow, 1 << narrow.bit_length()]
    before, after = sizes if widens else reversed(sizes)
    return Draw((*rows, before), lambda: [normal(0, (*rows, before), dtype)], {"size": after})


def _append_pages(random: Chance, dtype: str) -> Draw:
    batch, tokens = random.spread(1, 512), random.one_of(1, 1, random.spread(2, 4096))
    page_size, heads = random.one_of(1, 16, 64, 256), _heads(random)
    lengths = np.full(batch, tokens + random.spread(1, 1024), np.int32)

    def arguments() -> list[Any]:
        tables = shuffled_tables(lengths, page_size)
        shapes = (tables.size, page_size, *heads), (batch, tokens, *heads)
        arrays = [normal(*own, dtype) for own in enumerate(shapes)]
        return [*arrays, jnp.asarray(tables), jnp.asarray(lengths)]

    return Draw((batch, tokens, int(lengths[0]) + page_size, *heads), arguments, in_place=True)


def _top_keys(random: Chance, dtype: str) -> Draw:
    queries, keys = random.spread(1, 4096), random.spread(64, 65536)
    batch, (heads, size) = random.spread(1, 32), _heads(random)

    def arguments() -> list[Any]:
        shapes = (batch, queries, heads, size), (batch, keys, 1, size)
        return [normal(*own, dtype) for own in enumerate(shapes)]

    options = {"count": random.spread(4, min(keys // 4, 2048))}
    # Rounding may settle a near tie either way, so only the scores are compared.
    sizes = (batch, queries, keys, heads)
    return Draw(sizes, arguments, options, joined=lambda result: jnp.sort(result[1]))


_DRAWS: dict[str, Callable[[Chance, str], Draw]] = {
    "masked_softmax": _masked_softmax,
    "norm_rope": _norm_rope,
    "merge_attention": _merge_attention,
    "reduce_split_k": _reduce_split_k,
    "reduce_dkv_chunks": _reduce_dkv_chunks,
    "pad_heads": functools.partial(_resized, widens=True),
    "unpad_heads": functools.partial(_resized, widens=False),
    "append_pages": _append_pages,
    "top_keys": _top_keys,
}


def cases(count: int = COUNT, most_entries: int = _MOST_ENTRIES) -> Iterator[Case]:
    for seed in range(count):
        random, function = Chance(seed), list(_DRAWS)[seed % len(_DRAWS)]
        dtype = random.one_of("bfloat16", "bfloat16", "float16", "float32")
        while math.prod((draw := _DRAWS[function](random, dtype)).sizes) > most_entries:
            pass
        ours, peer = (
            functools.partial(getattr(module, function), **draw.options)
            for module in (jax_fused, reference)
        )
        options = "".join(f" {name}={value}" for name, value in draw.options.items())
        case = Case(
            f"random block {seed} {function} {list(draw.sizes)} {dtype}{options}",
            draw.arguments,
            ours,
            {"XLA": peer},
            MIN_SPEEDUP,
            in_place=draw.in_place,
            peers_in_place=draw.in_place,
            joined=draw.joined,
        )
        yield from forward_and_train(case, 1) if draw.is_trained else [case]
