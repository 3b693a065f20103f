"""Tiles that are boxes of a grid, and masks that are constant on small blocks."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import rules
from support.arrays import Random
from support.lowering import handlers, launches
from support.strategies import attention_problem

import jax_fused
from jax_fused import mods
from jax_fused._attention import boxes, primitives
from jax_fused._attention.backends import block_masks, composed, on_grid, rule_as_mask
from jax_fused._core import target

spec = jax.ShapeDtypeStruct


@pytest.fixture(
    params=["plain", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("fastest", "portable"))]
)
def in_boxes(request, monkeypatch, large_tiles):
    """Small grids then take boxes too. "plain" gives the boxed problem to plain JAX."""
    boxed = []

    def solve(self, problem, backend, target):
        return on_grid.solve(problem, on_grid.choose(problem), composed.solve)

    def noted(*given, original=on_grid._boxed):
        boxed.append(original(*given))
        return boxed[-1]

    monkeypatch.setattr(boxes, "_steps_by_rows", lambda *_: math.inf)
    monkeypatch.setattr(boxes, "choose", boxes.choose.__wrapped__)
    monkeypatch.setattr(on_grid, "_boxed", noted)
    monkeypatch.setattr(composed.Composed, "cost", lambda *_: math.inf)
    if request.param == "plain":
        monkeypatch.setattr(on_grid.launch, "refusal", lambda _: None)
        for kernel in (primitives.Attention, primitives.AttentionBackward):
            monkeypatch.setattr(kernel, "solve", solve)
    else:
        monkeypatch.setenv(target.SWITCH, request.param)
    yield
    assert boxed


def neighbours(grid, window, tokens):
    seen = True
    for at, length, width in zip(
        np.indices(grid).reshape(len(grid), -1), grid, window, strict=True
    ):
        first = np.clip(at - width // 2, 0, length - width)[:, None]
        seen = seen & (at >= first) & (at < first + width)
    return np.pad(seen, (0, tokens - len(seen)))


@pytest.mark.usefixtures("in_boxes")
@pytest.mark.parametrize(
    ("grid", "window", "tokens", "options"),
    [
        ((19, 21), (9, 9), 399, {"sinks": Random().normal(2), "return_residual": True}),
        (
            (3, 10, 13),
            (2, 5, 8),
            400,
            {"is_causal": True, "key_value_seq_lengths": np.int32([400, 250])},
        ),
        (
            (16, 24),
            (5, 9),
            384,
            {"local_window_size": (40, 30), "segment_ids": np.arange(384) // 150},
        ),
    ],
    ids=["overhang", "further tokens", "segments"],
)
def test_neighbourhoods(grid, window, tokens, options):
    shape = (2, tokens, 2, 32)
    mask = neighbours(grid, window, tokens)
    problem = attention_problem(Random(), shape, shape, "float16", mask=mask, **options)
    rule = mods.all_of(mods.neighbourhood(grid, window), lambda b, h, i, j: j >= 0)
    problem.check(lambda x: problem.call(x | {"mask": None, "mask_mod": rule}))


@pytest.mark.usefixtures("in_boxes")
@pytest.mark.parametrize("offset", [0, np.int32([5, 0])], ids=["known", "traced"])
def test_any_rules_keep_their_positions_and_gradients(offset):
    def is_visible(b, h, i, j):
        return ((i // 18 - j // 18) ** 2 + (i % 18 - j % 18) ** 2 <= 20 + h) & (j != i + 1)

    def term(t, b, h, i, j):
        return t["of_query"][b, i] * t["of_key"][h, j] + t["grid"][i % 18 // 3, j % 18 // 2]

    def by_rules(tables, **x):
        score_mod = lambda s, *at: s + term(tables, *at)  # noqa: E731
        return jax_fused.dot_product_attention(
            **x, score_mod=score_mod, mask_mod=is_visible, grid=(15, 18), query_offset=offset
        )

    tables = {n: a for n, a in rules.tables().items() if n in ("of_query", "of_key", "grid")}
    arrays = rules.heads("float16", 32, 270, 270) | {"tables": tables}
    by_arrays = functools.partial(
        rules.by_arrays, term=term, is_visible=is_visible, query_offset=offset
    )
    rules.assert_agree(
        rules.with_gradients(by_rules, arrays), rules.with_gradients(by_arrays, arrays)
    )


@pytest.mark.usefixtures("in_boxes")
@pytest.mark.parametrize("size", [64, 192])
def test_a_nan_reaches_only_its_neighbours(size):
    """It lies in the first example's last frame, beside the second example's overhang."""
    grid, window, shape = (5, 9, 11), (3, 5, 5), (2, 495, 1, size)
    mask = neighbours(grid, window, 495)
    problem = attention_problem(Random(), shape, (*shape[:-1], 64), "float16", mask=mask)
    value = problem.arrays["value"].copy()
    value[0, 470] = np.nan
    rule = {"value": value, "mask": None, "mask_mod": mods.neighbourhood(grid, window)}
    expected = problem.expected.value.copy()
    expected[0, mask[:, 470]] = np.nan
    np.testing.assert_allclose(
        jax.jit(lambda x: problem.call(x | rule))(problem.arrays), expected, atol=3e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["fastest", "portable"])
def test_a_long_sequence_skips_stretches_of_tiles(family, monkeypatch):
    """The built-in window and segments, which other tests check, hide the same."""
    monkeypatch.setenv(target.SWITCH, family)
    arrays, ids = rules.heads("float16", 64, 20000, 20000, (1,)), jnp.arange(20000) // 7777
    rule = mods.all_of(
        mods.documents(ids), lambda b, h, i, j: (i - j) // 3 * 3 <= 900, mods.causal()
    )
    ours = functools.partial(jax_fused.dot_product_attention, mask_mod=rule)
    built_in = functools.partial(
        jax_fused.dot_product_attention, segment_ids=ids, local_window_size=(902, 0)
    )
    rules.assert_agree(rules.with_gradients(ours, arrays), rules.with_gradients(built_in, arrays))


@pytest.mark.usefixtures("hopper", "uncompiled")
@pytest.mark.parametrize(
    ("grid", "window", "stride", "slots"),
    [
        ((30, 48, 80), (18, 24, 24), (2, 8, 8), (115200, 115200)),
        ((256, 256), (17, 17), 1, (65536, 256 * 272)),
        ((24, 24), (7, 7), 1, (576, 576)),
    ],
    ids=["whole boxes", "shifted keys", "too small to pay"],
)
def test_the_choice_of_boxes(grid, window, stride, slots):
    rule, rows = (
        mods.neighbourhood(grid, window, stride=stride),
        spec((1, math.prod(grid), 8, 64), "bfloat16"),
    )
    attend = functools.partial(jax_fused.dot_product_attention, mask_mod=rule)
    forward, backward = launches(jax.grad(lambda x: attend(x, x, x).sum()), rows)
    assert forward.operands["key"] == rows.shape
    assert (backward.operands["query"][1], backward.operands["key"][1]) == slots


@pytest.mark.parametrize(
    ("grid", "error", "message"),
    [
        ((3, 4), ValueError, "grid must have no more points than the 10 keys"),
        ((1, 1, 1, 1), ValueError, "grid must have one to three axes"),
        ((2, 2.0), TypeError, "grid must be a Python int"),
    ],
)
def test_bad_grids(grid, error, message):
    with pytest.raises(error, match=message):
        jax_fused.dot_product_attention(*[np.zeros((10, 1, 8))] * 3, grid=grid)


@pytest.mark.gpu
@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("family", ["fastest", "portable"])
def test_a_costly_rule_becomes_a_mask(family, monkeypatch):
    monkeypatch.setenv(target.SWITCH, family)
    monkeypatch.setattr(rule_as_mask, "_LEAST_SCORES", 0)

    def rule(b, h, i, j):
        return ((i // 35 - j // 35) ** 2 + (i % 35 - j % 35) ** 2 <= 30) | (j >= 4300)

    mask = rule(0, 0, np.arange(7, 307)[:, None], np.arange(4500))
    options = {"query_offset": 7, "key_value_seq_lengths": np.int32([4500, 200])}
    shapes = (2, 300, 2, 128), (2, 4500, 1, 128)
    problem = attention_problem(Random(), *shapes, "float16", mask=mask, **options)

    def attend(x):
        return problem.call(x | {"mask": None, "mask_mod": rule})

    assert "rule_map" in handlers(attend, problem.arrays)
    problem.check(attend)


def in_blocks(chosen, size, length):
    return chosen.repeat(size[0], -2).repeat(size[1], -1)[..., :length, :length]


@pytest.mark.gpu
@pytest.mark.usefixtures("large_tiles")
@pytest.mark.parametrize("family", ["fastest", "portable"])
@pytest.mark.parametrize(
    ("size", "density", "key_heads", "options"),
    [
        ((64, 64), 0.1, 2, {}),
        ((64, 64), 0.9, 2, {"is_causal": True}),
        ((8, 32), 0.02, 1, {"local_window_size": (300, 100), "return_residual": True}),
        ((1, 128), 0.002, 2, {}),
        ((3, 5), 0.0005, 2, {}),
    ],
    ids=["lists", "dense", "group", "rows", "odd"],
)
def test_small_blocks(size, density, key_heads, options, family, monkeypatch, check_fused):
    monkeypatch.setenv(target.SWITCH, family)
    monkeypatch.setattr(block_masks, "_LEAST_SCORES", 0)
    chosen = Random().mask((2, key_heads, *(-(-600 // side) for side in size)), density=density)
    shapes = (2, 600, 2, 64), (2, 600, key_heads, 64)
    problem = attention_problem(
        Random(), *shapes, "float16", mask=in_blocks(chosen, size, 600), **options
    )
    problem.check(lambda x: problem.call(x | {"mask": None, "mask_mod": mods.blocks(chosen, size)}))


@pytest.mark.usefixtures("hopper", "uncompiled")
@pytest.mark.parametrize(
    ("size", "expected"), [(64, {"hopper_forward", "hopper_lists"}), (128, {"hopper_forward"})]
)
def test_only_blocks_under_a_tile_may_become_lists(size, expected):
    def attend(x, chosen):
        rule = lambda b, h, i, j: jnp.invert(chosen[i // size, j // size])  # noqa: E731
        return jax_fused.dot_product_attention(x, x, x, mask_mod=rule)

    rows, chosen = spec((1, 2**14, 8, 64), "bfloat16"), spec((2**14 // size,) * 2, bool)
    assert set(handlers(attend, rows, chosen)) == expected
