"""`top_keys`, against a loop over the queries. Small integers make scores exact, and often tie."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import oracle, rules
from support.arrays import Random, with_nans
from support.lowering import handlers, largest_array, lowered_text
from support.meshes import AUTO, EXPLICIT, absent_gpus, make_mesh, place, shapes_on
from support.strategies import offsets_of

import jax_fused
from jax_fused._attention import slabs, top_keys

spec = jax.ShapeDtypeStruct


@pytest.fixture(scope="module", autouse=True)
def small_steps():
    """Every case then has several slabs of queries, and several merges of keys."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slabs, "entries_for", lambda _: 600)
        patch.setattr(top_keys, "_LEAST_KEYS_OF_A_STEP", 8)
        patch.setattr(top_keys, "_STEP_OVER_COUNT", 1)
        yield


def whole_numbers(*shape, dtype="float32"):
    return Random(sum(shape)).integers(shape, -2, 2).astype(dtype)


def by_loops(query, key, count, weights=None, block_size=1, **rules):
    """For one sequence."""
    queries, (keys, key_heads, _) = len(query), key.shape
    visible = oracle.visible_keys((queries, keys), **rules)
    indices = np.full((queries, key_heads, count), -1, np.int32)
    scores = np.full(indices.shape, -np.inf, np.float32)
    for i, head in np.ndindex(queries, key_heads):
        products = np.split(np.float64(query[i]), key_heads)[head] @ np.float64(key[:, head]).T
        if weights is not None:
            products = np.split(weights[i], key_heads)[head][:, None] * products.clip(0)
        best = {}
        for j in np.flatnonzero(visible[i]):
            best[j // block_size] = max(best.get(j // block_size, -np.inf), products[:, j].sum())
        chosen = sorted(sorted(best, key=lambda block: (-best[block], block))[:count])
        indices[i, head, : len(chosen)] = chosen
        scores[i, head, : len(chosen)] = [best[block] for block in chosen]
    return indices, scores


def check(arrays, count, expected, join=np.stack, **options):
    choose = functools.partial(jax_fused.top_keys, count=count, **options)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = jax.jit(choose)(**arrays)
    for got, parts in zip(actual, zip(*expected, strict=True), strict=True):
        np.testing.assert_array_equal(got, join(parts), strict=True)


@pytest.mark.parametrize(
    ("count", "block_size", "is_weighted", "dtype"),
    [
        (5, 1, True, "bfloat16"),
        (3, 4, False, "float32"),
        (50, 1, False, "float16"),
        (2, 99, True, "float32"),
    ],
)
def test_dense(count, block_size, is_weighted, dtype):
    lengths, offsets = np.int32([37, 20]), np.int32([18, -3])
    ids = tuple(Random(n).mask((2, n), density=0.8).astype(np.int32) for n in (19, 37))
    arrays = {
        "query": whole_numbers(2, 19, 4, 3, dtype=dtype),
        "key": with_nans(
            whole_numbers(2, 37, 2, 3, dtype=dtype),
            ~oracle.within_lengths(37, lengths)[..., None, None],
        ),
        "weights": whole_numbers(2, 19, 4) if is_weighted else None,
        "key_value_seq_lengths": lengths,
        "query_offset": offsets,
        "segment_ids": ids,
    }
    options = {"block_size": block_size, "is_causal": count != 3}
    examples = (jax.tree.map(lambda x, b=b: x[b], arrays) for b in range(2))
    check(arrays, count, [by_loops(**x, count=count, **options) for x in examples], **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("group", "size", "dtype", "count", "block_size"),
    [
        (64, 128, "bfloat16", 300, 1),
        (5, 256, "float16", 2000, 1),
        (1, 72, "float32", 7, 100),
        (12, 64, "float32", 40, 3),
    ],
)
def test_several_tiles_and_slabs(group, size, dtype, count, block_size, monkeypatch):
    monkeypatch.setattr(top_keys, "_MOST_RANKS", 2**18)
    arrays = {
        "query": whole_numbers(90, 2 * group, size, dtype=dtype),
        "key": whole_numbers(2500, 2, size, dtype=dtype),
        "weights": whole_numbers(90, 2 * group) if group > 1 else None,
    }
    options = {"block_size": block_size, "is_causal": True, "query_offset": 2270}
    check(arrays, count, [by_loops(**arrays, count=count, **options)], np.concatenate, **options)


def test_packed():
    offsets, options = offsets_of([9, 0, 1, 2, 22]), {"block_size": 3, "is_causal": True}
    arrays = {"query": whole_numbers(37, 2, 3), "key": whole_numbers(37, 1, 3)}
    arrays["weights"] = whole_numbers(37, 2)
    expected = [
        by_loops(**{name: x[rows] for name, x in arrays.items()}, count=3, **options)
        for rows in oracle.sequence_rows(offsets, 37)
    ]
    expected.append(by_loops(arrays["query"][34:], arrays["key"][:0], 3))
    check(arrays | {"cu_seqlens": offsets}, 3, expected, np.concatenate, **options)


@pytest.mark.parametrize("is_ragged", [False, True], ids=["padded", "ragged"])
def test_paged(is_ragged):
    pages = whole_numbers(9, 5, 2, 3, dtype="float8_e4m3fn" if is_ragged else "bfloat16")
    tables, lengths = np.int32([[4, 0, 6, 2], [8, 3, -1, 99]]), np.int32([18, 7])
    queries = [whole_numbers(n, 4, 3, dtype="bfloat16") for n in (4, 1 if is_ragged else 4)]
    options = {"block_size": 2, "is_causal": True}
    expected = [
        by_loops(q, oracle.read_pages(pages, table, n, 0), 3, query_offset=n - len(q), **options)
        for q, table, n in zip(queries, tables, lengths, strict=True)
    ]
    join = np.concatenate if is_ragged else np.stack
    arrays = {"query": join(queries), "key": pages, "block_tables": tables}
    arrays |= {
        "key_value_seq_lengths": lengths,
        "cu_seqlens": offsets_of([4, 1]) if is_ragged else None,
    }
    check(arrays, 3, expected, join, **options)


def test_a_nan_and_a_missing_page_show_in_the_rows_that_see_them():
    pages = with_nans(np.ones((2, 2, 1, 1), np.float32), np.arange(4).reshape(2, 2, 1, 1) == 3)
    choose = jax.jit(functools.partial(jax_fused.top_keys, count=1, is_causal=True))
    indices, scores = choose(
        -np.ones((2, 4, 1, 1), np.float32),
        pages,
        block_tables=np.int32([[0, 1], [0, -1]]),
        key_value_seq_lengths=np.int32([4, 4]),
    )
    assert indices.squeeze().tolist() == [[0, 0, 0, 3], [0, 0, 2, 2]]
    np.testing.assert_array_equal(
        scores.squeeze(), [[-1, -1, -1, np.nan], [-1, -1, np.nan, np.nan]]
    )


@pytest.mark.parametrize("shape", [(0, 5, 2), (3, 0, 2), (3, 5, 0)], ids=["T", "S", "count"])
def test_empty_arrays(shape):
    arrays = {"query": whole_numbers(shape[0], 2, 3), "key": whole_numbers(shape[1], 1, 3)}
    check(arrays, shape[2], [by_loops(**arrays, count=shape[2])], np.concatenate)


POINT = {
    "query": Random(1).normal((2, 8, 4, 3)),
    "key": Random(2).normal((2, 12, 2, 3)),
    "weights": Random(3).normal((2, 8, 4)),
}


def ours(x):
    with jax.default_matmul_precision("highest"):
        return jax_fused.top_keys(**x, count=2, block_size=2, is_causal=True)[1]


def by_sorting(x):
    key = x["key"].repeat(4 // x["key"].shape[2], 2)
    products = jnp.einsum("btnh,bsnh->btns", x["query"], key, precision="highest")
    terms = (x["weights"][..., None] * jax.nn.relu(products)).reshape(
        2, 8, x["key"].shape[2], -1, 12
    )
    each = jnp.where(np.tri(8, 12, dtype=bool)[:, None], terms.sum(3), -jnp.inf)
    blocks = each.reshape(2, 8, -1, 6, 2)
    blocks = jnp.take_along_axis(blocks, blocks.argmax(-1, keepdims=True), -1)[..., 0]
    return jnp.take_along_axis(blocks, jnp.argsort(-blocks, stable=True)[..., :2].sort(), -1)


def loss_of(scores):
    return lambda x: jnp.sin(jnp.nan_to_num(scores(x), neginf=0)).sum()


def assert_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), actual, expected)


@pytest.mark.parametrize(
    "transform",
    [
        jax.grad,
        lambda loss: lambda x: jax.jvp(loss, (x,), (x,)),
        lambda loss: lambda x: jax.jvp(jax.grad(jax.checkpoint(loss)), (x,), (x,)),
        lambda loss: jax.grad(
            lambda x: jax.vmap(lambda q: loss(x | {"query": q}))(
                jnp.stack([x["query"], -x["query"]])
            ).sum()
        ),
    ],
    ids=["grad", "jvp", "second", "vmap"],
)
def test_derivatives(transform):
    assert_close(*(jax.jit(transform(loss_of(scores)))(POINT) for scores in (ours, by_sorting)))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["fastest", "portable"])
@pytest.mark.parametrize(
    ("group", "size", "dtype", "is_weighted", "is_packed"),
    [
        (70, 128, "bfloat16", True, False),
        (4, 20, "float32", False, True),
        (9, 256, "bfloat16", True, True),
    ],
)
def test_fused_gradients(group, size, dtype, is_weighted, is_packed, family, monkeypatch):
    """The first queries have padding, whose cotangents are NaN."""
    monkeypatch.setenv("JAX_FUSED_KERNEL", family)
    batch = () if is_packed else (2,)
    x = {"query": whole_numbers(*batch, 200, 2 * group, size, dtype=dtype)}
    x["key"] = whole_numbers(*batch, 200, 2, size, dtype=dtype)
    x |= {"weights": whole_numbers(*batch, 200, 2 * group)} if is_weighted else {}
    options = {"is_causal": True, "block_size": 2} | (
        {"cu_seqlens": [0, 40, 190]} if is_packed else {}
    )

    def gradients(library, x):
        scores, pull = jax.vjp(lambda x: library.top_keys(**x, count=70, **options)[1], x)
        return pull(jnp.where(scores > -jnp.inf, Random().normal(scores.shape), jnp.nan))

    ours, theirs = (functools.partial(gradients, own) for own in (jax_fused, jax_fused.reference))
    assert handlers(ours, x)[-1].endswith("lists_backward")
    rules.assert_agree(jax.jit(ours)(x), jax.jit(theirs)(x), dtype)


SPECS = {"query": P("b", None, "n"), "key": P("b", None, "n"), "weights": P("b", None, "n")}
MESHES = {
    "auto": (AUTO, SPECS, 2),
    "explicit": (EXPLICIT, SPECS, 2),
    "shard_map": (AUTO, SPECS, 2),
    "queries": (AUTO, dict.fromkeys(SPECS, P("b", "n")) | {"key": P("b")}, 2),
    "one key head": (EXPLICIT, SPECS | {"key": P("b")}, 1),
    "one key head, auto": (AUTO, SPECS | {"key": P("b")}, 1),
}


def on_mesh(kind):
    """The gradient of a loss, and where to take it."""
    _, specs, key_heads = MESHES[kind]
    mapped = jax.shard_map(ours, in_specs=(specs,), out_specs=SPECS["query"])
    point = POINT | {"key": POINT["key"][:, :, :key_heads]}
    return jax.jit(jax.grad(loss_of(mapped if kind == "shard_map" else ours))), point


@pytest.mark.parametrize("kind", MESHES)
def test_meshes(kind):
    (mode, specs, key_heads), (gradient, point) = MESHES[kind], on_mesh(kind)
    with jax.set_mesh(mesh := make_mesh(mode)):
        placed = place(point, specs, mesh)
        compiled = gradient.lower(placed).compile()
        actual = compiled(placed)
    assert_close(actual, jax.jit(jax.grad(loss_of(by_sorting)))(point))
    assert key_heads == 1 or not re.findall("all-gather|all-to-all", compiled.as_text())


@pytest.mark.absent_gpus
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map", "queries"])
def test_absent_gpus(kind):
    (mode, specs, _), (gradient, point) = MESHES[kind], on_mesh(kind)
    with jax.set_mesh(mesh := make_mesh(mode, devices=absent_gpus(90))):
        lowered = gradient.lower(shapes_on(point, specs, mesh))
    text = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
    assert not re.findall("all-gather|all-to-all", text)


@pytest.mark.usefixtures("hopper")
def test_it_is_fused_or_says_why_not():
    rows, wide = spec((99, 2, 64), "bfloat16"), spec((99, 2, 512), "bfloat16")
    assert handlers(lambda x: jax_fused.top_keys(x, x, 5), rows) == ["choose_keys"]
    assert not handlers(lambda x: jax_fused.reference.top_keys(x, x, 5), rows)
    with pytest.warns(UserWarning, match="top_keys .* heads of up to 256, not 512"):
        assert not handlers(lambda x: jax_fused.top_keys(x, x, 5), wide)


def test_memory_is_linear(monkeypatch):
    monkeypatch.setattr(slabs, "entries_for", lambda _: slabs._ENTRIES_ON_AN_ACCELERATOR)
    query, key = (spec((1, 2**17, heads, 128), "bfloat16") for heads in (16, 1))
    step = jax.grad(lambda *x: jax_fused.top_keys(*x, 512, is_causal=True)[1].max(), (0, 1))
    assert largest_array(lowered_text(step, query, key)) < 1.1 * query.size


PAGES = {"key": np.zeros((3, 4, 2, 3), np.float32), "block_tables": [[0], [1]]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"count": -1}, ValueError, "count must not be negative"),
        ({"count": 2.0}, TypeError, "count must be a Python int"),
        ({"block_size": (1, 2)}, TypeError, "block_size must be an int"),
        ({"block_size": 0}, ValueError, "block_size must lie in .* got 0"),
        ({"weights": np.zeros((2, 8, 2))}, ValueError, r"weights must be \[\*B, T, N\]"),
        ({"key": np.zeros((2, 12, 3, 3), np.float32)}, ValueError, "heads of key must divide"),
        ({"cu_seqlens": [0, 8]}, ValueError, "with cu_seqlens, query must"),
        ({"cu_seqlens": [0, 8], "query_offset": 1}, ValueError, "query_offset must be left out"),
        (PAGES, TypeError, "key_value_seq_lengths must"),
        (PAGES | {"key_value_seq_lengths": [4, 5]}, ValueError, "key_value_seq_lengths must lie"),
        (PAGES | {"segment_ids": [0]}, ValueError, "segment_ids must be left out"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        jax_fused.top_keys(**POINT | {"count": 2} | options)
