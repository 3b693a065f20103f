"""`jax.jvp` in the queries, keys and values: over our own forward pass, and against XLA's."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.attention import fused
from benchmarks.case import Case, Function, Shape, band_terms, heads, normal

MOST_COST = 4.0
SHAPES: tuple[Shape, ...] = ((32, 1024, 16, 64), (1, 8192, 12, 128))


def _pushing(attend: Function) -> Function:
    def step(*arrays: jax.Array) -> Any:
        return jax.jvp(attend, arrays[:3], arrays[3:])

    return step


def _with_tangents(shape: Shape) -> list[jax.Array]:
    return [*heads(shape), *(normal(seed, shape) for seed in range(4, 7))]


def _cost(shape: Shape, most: float | None, name: str = "", **options: Any) -> Case:
    attend = functools.partial(fused, **options)
    return Case(
        f"jvp {list(shape)}{name}, over forward",
        functools.partial(_with_tangents, shape),
        _pushing(attend),
        {"forward": attend},
        most and 1 / most,
        peer_arguments=functools.partial(heads, shape),
        mode="jvp",
        terms=functools.partial(band_terms, shape, options.get("is_causal", False)),
    )


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        yield _cost(shape, MOST_COST)
        yield Case(
            f"jvp {list(shape)}, against XLA",
            functools.partial(_with_tangents, shape),
            _pushing(fused),
            {"XLA": _pushing(jax.nn.dot_product_attention)},
            None,
            tolerance=0.1,
            mode="jvp",
            terms=functools.partial(band_terms, shape),
            fills_memory=True,
        )
    yield _cost(SHAPES[1], None, " causal", is_causal=True)
    yield _cost(SHAPES[1], None, " causal, soft cap", is_causal=True, logits_soft_cap=30.0)
    yield _cost((4, 4096, 8, 256), None)
