"""Programs compiled for four GPUs that aren't there.

CPU devices never reach a kernel's lowering, and lowering for CUDA doesn't partition. Only compiling
for a topology of GPUs does both. tests/core/test_sharding.py checks the numbers.
"""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P
from support import pages, parts, ring, rules, samples, serving
from support.arrays import Random
from support.examples import load_example
from support.lowering import unversioned
from support.meshes import AUTO, EXPLICIT, absent_gpus, make_mesh, shapes_on, specs_of
from support.problem import with_gradients, with_tangents
from support.samples import each_sample
from support.strategies import attention_problem

import jax_fused
from jax_fused._attention.backends.serving import Serving

pytestmark = [pytest.mark.absent_gpus, pytest.mark.extension]

each_card = pytest.mark.parametrize("card", [90, 80], ids=["sm_90", "sm_80"])
# The types of the mesh's axes, and those that a shard_map takes.
KINDS = {
    "auto": (AUTO, ""),
    "explicit": (EXPLICIT, ""),
    "mixed": ((EXPLICIT, AUTO), ""),
    "shard_map": (AUTO, "bn"),
    "partial_shard_map": (AUTO, "b"),
}


@pytest.fixture(autouse=True)
def default_kernels(monkeypatch):
    monkeypatch.delenv("JAX_FUSED_KERNEL", raising=False)


def compiled_text(function, *arguments):
    # XLA's own kernels would need a GPU to be tuned on, and aren't under test.
    options = {"xla_gpu_autotune_level": 0}
    return jax.jit(function).lower(*arguments).compile(options).as_text()


def kernels_in(text):
    """Each launch's handler, and the size of its first result."""
    calls = re.findall(r'= \(?\w+\[([\d,]*)\].*custom_call_target="jax_fused_(\w+)"', text)
    sizes = (math.prod(map(int, re.findall(r"\d+", shape))) for shape, _ in calls)
    return [(unversioned(name), size) for (_, name), size in zip(calls, sizes, strict=True)]


def on_mesh(problem, specs, mesh):
    cotangent = None if problem.forward_only else shapes_on(problem.cotangent, specs[1], mesh)
    return shapes_on(problem.arrays, specs[0], mesh), cotangent


@each_sample
@each_card
@pytest.mark.parametrize("kind", KINDS)
def test_value_and_gradient(kind, card, sample):
    (mode, manual), problem = KINDS[kind], sample()
    mesh, specs, function = (
        make_mesh(mode, devices=absent_gpus(card)),
        specs_of(problem),
        problem.call,
    )
    if manual:
        taken = specs_of(problem, manual)
        function = jax.shard_map(
            function, in_specs=(taken[0],), out_specs=taken[1], axis_names=set(manual)
        )
    with jax.set_mesh(mesh):
        text = compiled_text(with_gradients(function), *on_mesh(problem, specs, mesh))
    assert not re.findall("all-gather|all-to-all|collective-permute", text)
    output, spec = jax.tree.leaves(problem.expected)[0].value, jax.tree.leaves(specs[1])[0]
    shard = math.prod(jax.NamedSharding(mesh, spec).shard_shape(output.shape))
    launches = kernels_in(text)
    # The composed path's one kernel is the softmax, which gives weights.
    assert launches if sample is samples.attention else shard in [size for _, size in launches]
    if sample is samples.packed:
        assert any("portable" in name for name, _ in launches) == (card == 80)


@pytest.mark.parametrize(("kind", "card"), [*((kind, 90) for kind in KINDS), ("auto", 80)])
def test_tangents(kind, card):
    (mode, manual), problem = KINDS[kind], samples.fused_options()
    mesh, function = make_mesh(mode, devices=absent_gpus(card)), problem.call
    if manual:
        taken = specs_of(problem, manual)
        function = jax.shard_map(
            function, in_specs=(taken[0],), out_specs=taken[1], axis_names=set(manual)
        )
    arrays, _ = on_mesh(problem, specs_of(problem), mesh)
    with jax.set_mesh(mesh):
        text = compiled_text(with_tangents(function), arrays, of_heads(arrays))
    assert not re.findall("all-gather|all-to-all|collective-permute|all-reduce", text)
    family, quarter = "hopper" if card == 90 else "portable", problem.expected[0].value.size // 4
    assert [x for x in kernels_in(text) if x[0] != "tile_map"] == [(f"{family}_tangent", quarter)]


def of_heads(arrays):
    return {name: arrays[name] for name in ("query", "key", "value")}


def kernels_with_no_collective(problem, mode, axes, card=90):
    mesh = make_mesh(mode, devices=absent_gpus(card))
    with jax.set_mesh(mesh):
        arrays, _ = on_mesh(problem, specs_of(problem, **axes), mesh)
        text = compiled_text(problem.call, arrays)
    assert not re.findall("all-gather|all-to-all|collective-permute|all-reduce", text)
    return kernels_in(text)


@pytest.mark.parametrize(
    ("sample", "mode"),
    [("ragged_float8", AUTO), ("ragged_rules", EXPLICIT), ("padded_latent", AUTO)],
)
def test_a_pagewise_step_stays_split(sample, mode, monkeypatch):
    monkeypatch.setattr(Serving, "refusal", lambda *_: "a test wants plain JAX")
    step = serving.SAMPLES[sample]()
    assert not kernels_with_no_collective(step, mode, serving.axes_of(step))


@pytest.mark.parametrize(
    ("sample", "mode", "card", "shards"),
    [
        ("ragged_float8", AUTO, 90, 2),
        ("ragged_float8", EXPLICIT, 80, 2),
        ("ragged_rules", AUTO, 90, 2),
        ("padded_latent", EXPLICIT, 90, 4),
        ("padded_latent", (EXPLICIT, AUTO), 80, 4),
        ("padded_rules", AUTO, 80, 4),
        ("shared_token_scales", AUTO, 90, 4),
        ("shared_token_scales", EXPLICIT, 80, 4),
    ],
)
def test_a_serving_kernel_runs_on_its_own_shard(sample, mode, card, shards):
    step, family = serving.SAMPLES[sample](), "hopper" if card == 90 else "portable"
    launches = kernels_with_no_collective(step, mode, serving.axes_of(step), card)
    assert launches == [(f"{family}_serving", step.expected[0].value.size // shards)]


@pytest.mark.parametrize(("mode", "card"), [(AUTO, 90), (EXPLICIT, 80)])
def test_decoding_with_rules_runs_on_its_own_shard(mode, card):
    step = serving.case([2, 1], [9, 140], ragged=False, rules=("stripes", "every_index"))
    launches = kernels_with_no_collective(step, mode, serving.axes_of(step), card)
    assert launches == [("decode_forward", step.expected[0].value.size // 4)]


@each_card
@pytest.mark.parametrize("mode", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_the_greatest_logit_over_pages_stays_with_its_heads(mode, card):
    step = serving.case([1, 20], [900, 60], head_size=64, sinks=Random().normal(4))
    mesh = make_mesh(mode, devices=absent_gpus(card))
    specs = dict.fromkeys(step.arrays, P()) | {"query": P(None, "n")}
    specs |= dict.fromkeys(["key_pages", "value_pages"], P(None, None, "n"))
    text = compiled_text(
        step.replace(return_max_logit=True).call, shapes_on(step.arrays, specs, mesh)
    )
    assert "all-gather" not in text
    assert [size for _, size in kernels_in(text)] == [step.arrays["query"].size // 2]


@pytest.mark.parametrize("mode", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_ragged_tokens_are_quantised_where_their_heads_are(mode):
    problem, axes = serving.ragged_append()
    launches = kernels_with_no_collective(problem, mode, axes)
    assert launches == [("append_pages", problem.arrays["pages"].size // 2)]


@each_card
@pytest.mark.parametrize("layout", ring.LAYOUTS)
def test_a_ring_within_automatic_axes(layout, card):
    problem = ring.full_problem("bfloat16")
    mesh = make_mesh(AUTO, names=("ring", "n"), devices=absent_gpus(card))
    function = ring.sharded(ring.on_each_device(problem, layout), mesh, axis_names={"ring"})
    rows = P(None, "ring", "n")
    specs = dict.fromkeys(problem.arrays, P()) | dict.fromkeys(["query", "key", "value"], rows)
    text = compiled_text(with_gradients(function), *on_mesh(problem, (specs, rows), mesh))
    assert "all-gather" not in text
    assert any("backward" in name for name, _ in kernels_in(text))


@each_card
def test_a_ring_with_dropout_and_further_results(card):
    flags = dict.fromkeys(["return_residual", "return_max_logit", "reproducible"], True)
    dropout = {"dropout_rate": 0.1, "dropout_rng": jnp.zeros(2, "uint32")}
    problem = ring.plain_problem("bfloat16", implementation="cuda", **flags, **dropout)
    mesh = make_mesh(AUTO, names=("ring", "n"), devices=absent_gpus(card))
    function = ring.sharded(ring.on_each_device(problem, "zigzag"), mesh, axis_names={"ring"})
    arrays = shapes_on(problem.arrays, dict.fromkeys(problem.arrays, P(None, "ring", "n")), mesh)

    def loss(arrays):
        output, residual, greatest = function(arrays)
        return output.astype("float32").var() + residual.sum(), greatest

    text = compiled_text(jax.grad(loss, has_aux=True), arrays)
    assert "all-gather" not in text
    assert any("backward" in name for name, _ in kernels_in(text))


def test_the_tangents_of_a_ring():
    problem = ring.full_problem("bfloat16")
    mesh = make_mesh(AUTO, names=("ring", "n"), devices=absent_gpus(90))
    function = ring.sharded(ring.on_each_device(problem, "zigzag"), mesh, axis_names={"ring"})
    specs = dict.fromkeys(problem.arrays, P())
    specs |= dict.fromkeys(of_heads(specs), P(None, "ring", "n"))
    arrays = shapes_on(problem.arrays, specs, mesh)
    text = compiled_text(lambda *x: with_tangents(function)(*x)[1], arrays, of_heads(arrays))
    assert "all-gather" not in text
    assert {name for name, _ in kernels_in(text)} == {"hopper_tangent", "resize_rows"}


def causal(x, **options):
    return jax_fused.dot_product_attention(x, x, x, is_causal=True, **options)


def rows_on(mesh, spec):
    return shapes_on(jax.ShapeDtypeStruct((4, 512, 8, 64), jnp.bfloat16), spec, mesh)


def test_queries_stay_split_and_only_keys_and_values_are_gathered():
    x = rows_on(make_mesh(AUTO, devices=absent_gpus(90)), P("b", "n"))
    text = compiled_text(jax.grad(lambda x: causal(x).astype("float32").var()), x)
    assert {size for _, size in kernels_in(text)} == {x.size // 4}


def test_queries_stay_split_in_tangents_and_second_derivatives():
    x = rows_on(make_mesh(AUTO, devices=absent_gpus(90)), P("b", "n"))
    gradient = jax.grad(lambda x: causal(x).astype("float32").var())
    text = compiled_text(lambda x: jax.jvp(gradient, (x,), (x,)), x)
    assert set(kernels_in(text)) == {(f"hopper_{y}", x.size // 4) for y in ("tangent", "backward")}


def check_a_quarter_of_the_queries(problem, card, **axes):
    mesh = make_mesh(AUTO, (1, 4), devices=absent_gpus(card))
    arguments = on_mesh(problem, specs_of(problem, **axes), mesh)
    with jax.set_mesh(mesh):
        text = compiled_text(with_gradients(problem.call), *arguments)
    family, quarter = "hopper" if card == 90 else "portable", problem.arrays["query"].size // 4
    assert kernels_in(text) == [(f"{family}_forward", quarter), (f"{family}_backward", quarter)]
    assert not re.findall("all-gather|all-to-all|collective-permute", text)


@each_card
@pytest.mark.parametrize(
    ("keys", "sizes", "options"),
    [
        (200, (192, 128), {}),
        (200, (576, 512), {}),
        (8192, (8, 8), {}),
        (200, (8, 8), {"bias": Random().normal((1, 2, 200, 200))}),
        (200, (8, 8), {"bias": Random().normal((1, 2, 200, 200)), "reproducible": True}),
    ],
    ids=["latent", "wide", "split-keys", "bias", "ordered-sums"],
)
@pytest.mark.usefixtures("persistent_kernel")
def test_particular_shapes_stay_split(keys, sizes, options, card):
    shapes = (4, 200, 2, sizes[0]), (4, keys, 2, sizes[1])
    problem = attention_problem(Random(), *shapes, "bfloat16", **options)
    mesh = make_mesh(AUTO, devices=absent_gpus(card))
    arguments = on_mesh(problem, specs_of(problem, bias=".n..", output="b.n."), mesh)
    with jax.set_mesh(mesh):
        text = compiled_text(with_gradients(problem.call), *arguments)
    family = "hopper" if card == 90 else "portable"
    assert {name for name, _ in kernels_in(text)} >= {f"{family}_forward", f"{family}_backward"}
    assert not re.findall("all-gather|all-to-all|collective-permute", text)


@each_card
@pytest.mark.usefixtures("long_kernels")
def test_queries_stay_split_with_dropout(card):
    axes = {"query": "bn..", "key": "", "value": "", "output": ("bn..", "bn.")}
    check_a_quarter_of_the_queries(parts.with_dropout(), card, **axes)


@each_card
@pytest.mark.parametrize("with_positions", [False, True], ids=["open", "positions"])
def test_packed_queries_stay_split(with_positions, card):
    axes = {"query": "n..", "key": "", "value": "", "alibi_slopes": "", "output": ("n..", "n.")}
    check_a_quarter_of_the_queries(parts.packed(with_positions), card, **axes)


@each_card
@pytest.mark.parametrize(
    ("split", "mode"), [*((split, AUTO) for split in rules.SPLITS), ("batch and heads", EXPLICIT)]
)
def test_rules_stay_split(split, mode, card):
    def loss(x):
        table = x.pop("tables")["of_distance"]
        return jax_fused.dot_product_attention(
            **x,
            score_mod=lambda s, b, h, i, j: s + table[h, jnp.clip(j - i, -50, 50) + 50],
            mask_mod=rules.is_visible,
        ).sum()

    arrays = rules.heads(queries=512, keys=512) | {"tables": rules.tables()}
    mesh = make_mesh(mode, devices=absent_gpus(card))
    with jax.set_mesh(mesh):
        text = compiled_text(jax.grad(loss), shapes_on(arrays, rules.SPLITS[split], mesh))
    family, quarter = "hopper" if card == 90 else "portable", arrays["query"].size // 4
    assert kernels_in(text) == [(f"{family}_forward", quarter), (f"{family}_backward", quarter)]
    assert not re.findall(r"f16\[\S* all-gather|all-to-all", text)


@each_card
@pytest.mark.parametrize("mode", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_short_sequences_stay_split_and_sum_their_bias_gradient(mode, card):
    def loss(x, bias):
        return jax_fused.dot_product_attention(x, x, x, bias).astype("float32").var()

    mesh = make_mesh(mode, devices=absent_gpus(card))
    x = shapes_on(jax.ShapeDtypeStruct((512, 49, 4, 32), jnp.bfloat16), P("b", None, "n"), mesh)
    bias = shapes_on(jax.ShapeDtypeStruct((1, 4, 49, 49), jnp.float32), P(None, "n"), mesh)
    with jax.set_mesh(mesh):
        text = compiled_text(jax.grad(loss, (0, 1)), x, bias)
    assert kernels_in(text) == [("short_forward", x.size // 4), ("short_backward", x.size // 4)]
    assert re.search(r"f32\[1,2,49,49\].* all-reduce", text)
    assert not re.findall("all-gather|all-to-all|collective-permute", text)


def test_blocks_stay_split():
    mesh = make_mesh(AUTO, devices=absent_gpus(90))
    x = shapes_on(jax.ShapeDtypeStruct((2, 9001, 4, 64), jnp.float32), P("b", None, "n"), mesh)
    text = compiled_text(jax.grad(lambda x: causal(x, precision="highest").var()), x)
    assert "jax_fused_softmax" in text
    assert "all-gather" not in text


def test_arguments_may_be_on_two_meshes():
    devices = absent_gpus(90)
    x = rows_on(make_mesh(AUTO, devices=devices), P("b", None, "n"))
    flat = make_mesh(AUTO, (4,), ("all",), devices)
    gain = shapes_on(jax.ShapeDtypeStruct((64,), x.dtype), P(), flat)
    assert [
        size for _, size in kernels_in(compiled_text(lambda x, gain: causal(x * gain), x, gain))
    ] == [x.size // 4]


def test_a_constraint_may_be_the_only_sharding():
    layout = rows_on(make_mesh(AUTO, devices=absent_gpus(90)), P("b", None, "n"))
    x = jax.ShapeDtypeStruct(layout.shape, layout.dtype)
    text = compiled_text(lambda x: causal(jax.lax.with_sharding_constraint(x, layout.sharding)), x)
    assert [size for _, size in kernels_in(text)] == [x.size // 4]


@each_card
@pytest.mark.parametrize("shape", [(4, 1), (2, 2)], ids=["data", "data-and-ring"])
def test_the_training_example(shape, card):
    train_lm = load_example("train_lm")
    args = train_lm.make_parser().parse_args(["--layers=1", "--dtype=bfloat16", "--length=512"])
    train_lm.fill_defaults(args, jax.devices("cpu"), text_bytes=10**6)
    mesh = make_mesh(AUTO, shape, ("data", "sequence"), absent_gpus(card))
    text = train_lm.compile_step(args, mesh, use_jax_fused=True)[1].as_text()
    launches, rows = kernels_in(text), args.batch_size * args.length * args.width
    assert any("backward" in name for name, _ in launches)
    for name, size in launches:
        # The largest result is the gradient of all three projections.
        assert size <= 3 * rows // 4
        assert "norm_rope" in name or ("portable" in name) == (card == 80)
    # The tokens and the embeddings may be gathered; queries, keys and values have four axes.
    assert not re.findall(r"bf16\[\d+,\d+,\d+,\d+\]\S* all-gather", text)


def test_the_manuals_decoder():
    page = pages.run("decoder")
    mesh = make_mesh(AUTO, names=("data", "tensor"), devices=absent_gpus(90))
    weights = shapes_on(page.weights, page.SPECS, mesh)
    tokens = shapes_on(jax.ShapeDtypeStruct((8, 512), jnp.int32), P("data"), mesh)
    # Triton's kernels for the projections would be most of the time that this takes.
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    with jax.set_mesh(mesh):
        state = jax.eval_shape(page.optimiser.init, weights)
        text = page.train_step.lower(weights, state, tokens, tokens).compile(options).as_text()
    quarter = tokens.size * page.HEADS * page.HEAD_SIZE // 4
    assert sorted(kernels_in(text)) == [("hopper_backward", quarter), ("hopper_forward", quarter)]
    assert not re.findall("all-gather|all-to-all|collective-permute", text)
