"""Values, gradients and collectives on a 2 x 2 mesh, of CPU devices unless there are four GPUs."""

import math
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import parts, samples, serving
from support.arrays import Random
from support.lowering import launches
from support.meshes import AUTO, EXPLICIT, make_mesh, place, specs_of
from support.problem import Mapped, with_gradients
from support.samples import each_block, each_sample
from support.strategies import attention_problem

import jax_fused
from jax_fused._core import target

each_mode = pytest.mark.parametrize("mode", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def check_on_mesh(problem, mesh, specs, function=None):
    """Checks the numbers, and returns the outputs and the collectives that move whole shards."""
    cotangent = None if problem.forward_only else place(problem.cotangent, specs[1], mesh)
    inputs = place(problem.arrays, specs[0], mesh), cotangent
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(function or problem.call)).lower(*inputs).compile()
        outputs, gradients = compiled(*inputs)
    problem.check_results(outputs, gradients)
    return outputs, set(re.findall("all-gather|all-to-all|collective-permute", compiled.as_text()))


def check_stays_sharded(problem, mesh, specs, function=None):
    outputs, moves = check_on_mesh(problem, mesh, specs, function)
    assert not moves
    for output, spec in zip(jax.tree.leaves(outputs), jax.tree.leaves(specs[1]), strict=True):
        assert output.sharding.is_equivalent_to(NamedSharding(mesh, spec), output.ndim)


def shard_mapped(problem, specs, **options):
    return jax.shard_map(problem.call, in_specs=(specs[0],), out_specs=specs[1], **options)


@each_sample
@each_mode
def test_batch_and_heads_stay_sharded(mode, sample):
    """Each sample with several arguments shares some, whose gradients have to be summed."""
    problem = sample()
    check_stays_sharded(problem, make_mesh(mode), specs_of(problem))


@each_sample
@pytest.mark.parametrize("check_vma", [True, False], ids=["checked", "unchecked"])
def test_shard_map(check_vma, sample):
    problem = sample()
    specs = specs_of(problem)
    function = shard_mapped(problem, specs, check_vma=check_vma)
    check_stays_sharded(problem, make_mesh(AxisType.Auto), specs, function)


@pytest.mark.parametrize("sample", [samples.softmax, samples.split_k, samples.fused_options])
@each_mode
def test_partially_manual_shard_map(mode, sample):
    problem, mesh = sample(), make_mesh(mode)
    function = shard_mapped(problem, specs_of(problem, "b"), axis_names={"b"})
    check_stays_sharded(problem, mesh, specs_of(problem), function)


@pytest.mark.parametrize("names", [("p", "b", "n"), ("n", "p", "b")], ids="".join)
@pytest.mark.parametrize("key_heads", [1, 2])
def test_gradients_are_summed_over_one_of_two_axes_that_shard_map_leaves(key_heads, names):
    inner = samples.fused_options().replace(
        **{
            name: samples.fused_options().arrays[name][:, :, :key_heads]
            for name in ("key", "value")
        }
    )
    heads = ("query", "key", "value")
    problem = Mapped(inner, dict.fromkeys(heads, 0), size=2)
    arguments, outputs = specs_of(inner, key="b...", value="b...")
    arguments |= {name: P("p", *arguments[name]) for name in heads}
    outputs = jax.tree.map(lambda spec: P("p", *spec), outputs)

    def on_one_stage(arrays):
        own = arrays | {name: arrays[name][0] for name in heads}
        return jax.tree.map(lambda x: x[None], inner.call(own))

    manual = dict.fromkeys(problem.arrays, P()) | dict.fromkeys(heads, P("p"))
    function = jax.shard_map(on_one_stage, in_specs=(manual,), out_specs=P("p"), axis_names={"p"})
    check_on_mesh(problem, make_mesh(AUTO, (2, 2, 2), names), (arguments, outputs), function)


@each_sample
@pytest.mark.parametrize("modes", [(EXPLICIT, AUTO), (AUTO, EXPLICIT)], ids=["batch", "heads"])
def test_a_mesh_with_one_explicit_axis(modes, sample):
    problem = sample()
    check_stays_sharded(problem, make_mesh(modes), specs_of(problem))


def test_devices_that_hold_copies_are_not_summed():
    problem = samples.fused_options()
    check_stays_sharded(problem, make_mesh(AUTO, (2, 2, 2), ("b", "idle", "n")), specs_of(problem))


def split_queries(problem):
    """The specs with the queries, where the samples have their heads, on the mesh's second axis."""
    rows = dict.fromkeys(["key", "value"], "b...") | dict.fromkeys(["alibi_slopes", "sinks"], "")
    return specs_of(problem, **rows, query="bn..", bias="..n.", output=("bn..", "bn."))


@pytest.mark.parametrize("with_mask", [False, True], ids=["", "mask"])
def test_queries_stay_split_along_the_sequence(with_mask):
    random = Random()
    problem = attention_problem(
        random,
        (2, 256, 2, 8),
        (2, 200, 1, 8),
        "bfloat16",
        bias=random.normal((1, 2, 256, 200)),
        mask=random.mask((2, 1, 256, 200)) if with_mask else None,
        local_window_size=(70, 9),
        query_offset=np.int32([-20, 3]),
        query_seq_lengths=np.int32([100, 250]),
        alibi_slopes=random.uniform(2, 0, 0.1),
        sinks=random.normal(2),
        return_residual=True,
    )
    check_stays_sharded(problem, make_mesh(AUTO), split_queries(problem))


def test_split_queries_keep_their_dropout_pattern():
    """The oracle has the pattern of one device."""
    problem = parts.with_dropout()
    check_stays_sharded(problem, make_mesh(AUTO, (1, 4)), split_queries(problem))


each_packing = pytest.mark.parametrize("with_positions", [False, True], ids=["open", "positions"])


@each_packing
def test_packed_queries_stay_split_along_the_sequence(with_positions):
    problem = parts.packed(with_positions)
    specs = specs_of(problem, query="n..", key="", value="", alibi_slopes="", output=("n..", "n."))
    check_stays_sharded(problem, make_mesh(AUTO, (1, 4)), specs)


def test_the_composed_path_gathers_no_scores():
    queries, keys = 256, 192
    options = {"is_causal": True, "precision": "highest", "return_residual": True}
    problem = attention_problem(Random(), (2, queries, 2, 8), (2, keys, 1, 8), "float32", **options)
    mesh = make_mesh(AUTO, (1, 4))
    specs = specs_of(problem, query="bn..", key="bn..", value="bn..", output=("bn..", "bn."))
    inputs = place(problem.arrays, specs[0], mesh), place(problem.cotangent, specs[1], mesh)
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(problem.call)).lower(*inputs).compile()
        problem.check_results(*compiled(*inputs))

    def largest(text):
        shapes = re.findall(r"\b[a-z]+\d*\[([\d,]+)\]", text)
        return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)

    text = compiled.as_text()
    moves = re.findall(r"= (.*) (?:all-gather|all-to-all|collective-permute)\S*\(", text)
    assert 0 < largest(" ".join(moves)) <= problem.arrays["query"].size
    assert largest(text) <= 2 * 2 * queries * keys // 4


@pytest.mark.extension
@pytest.mark.usefixtures("each_kernel")
class TestEachPartOfTheQueriesOnOneDevice:
    """On a GPU, this shows what the kernels make of a shard's operands."""

    @pytest.fixture
    def check(self, monkeypatch):
        def check(problem):
            with parts.split_queries_by_hand(monkeypatch, 4, target.of_default_devices()) as split:
                problem.check()
            assert set(split) == {"jax_fused_attention", "jax_fused_attention_backward"}

        return check

    @pytest.mark.parametrize("queries", [256, 768])
    def test_dropout(self, queries, check):
        check(parts.with_dropout(queries, local_window_size=(queries - 20, 9)))

    @each_packing
    def test_packed_sequences(self, with_positions, check):
        check(parts.packed(with_positions))


@each_mode
@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize(
    ("sample", "axes", "argument"),
    [
        (samples.dense_attention, {"key": "bn.."}, "key"),
        (samples.softmax, {"scores": "b..n"}, "scores"),
        (samples.packed, {"cu_seqlens": "b"}, "cu_seqlens"),
        (samples.dkv_chunks, {"dkv_chunks": ".b.n."}, "dkv_chunks"),
        (samples.paged, {"value_pages": "b.n."}, "value_pages"),
    ],
    ids=["keys", "softmax", "offsets", "chunks", "pages"],
)
def test_a_gather_is_named(sample, axes, argument, mode):
    problem = sample()
    if sample is samples.paged:
        pools = {
            name: np.resize(x, (8, *x.shape[1:]))
            for name, x in problem.arrays.items()
            if "pages" in name
        }
        problem = problem.replace(**pools)
    with pytest.warns(UserWarning, match=f"jax_fused: {argument} is split between devices"):
        check_on_mesh(problem, make_mesh(mode), specs_of(problem, **axes))


@each_mode
def test_tokens_are_appended_to_a_pool_that_is_split_by_pages(mode):
    problem = samples.append()
    problem = problem.replace(pages=np.resize(problem.arrays["pages"], (8, 5, 2, 8)))
    check_on_mesh(problem, make_mesh(mode), specs_of(problem, pages="b.n.", output="b.n."))


def test_an_abstract_mesh_can_be_lowered_for():
    mesh = jax.sharding.AbstractMesh((2, 2), ("b", "n"))
    x = jax.ShapeDtypeStruct((2, 8, 4, 8), "bfloat16", sharding=NamedSharding(mesh, P("b")))
    lowered = (
        jax.jit(jax_fused.dot_product_attention).trace(x, x, x).lower(lowering_platforms=("cpu",))
    )
    assert lowered.out_info.shape == x.shape


CACHED = """
import sys, jax, jax_fused, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", sys.argv[2] == "True")
mesh = jax.sharding.Mesh(jax.devices(), ("b",))
x = np.arange(8, dtype="float32").reshape(2, 4, 1, 1)
x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("b")))
for window in (0, 1):
    def attend(x):
        return jax_fused.dot_product_attention(0 * x, x, x, local_window_size=window)
    print(np.asarray(jax.jit(attend)(x)).flat[0])
"""


def test_the_compilation_cache_tells_options_apart_and_serves_a_second_process(tmp_path):
    def run(flag):
        command = [sys.executable, "-c", CACHED, str(tmp_path), str(flag)]
        output = subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"})
        assert list(map(float, output.split())) == [0, 0.5]
        return sorted(tmp_path.glob("jit_attend*-cache"))

    first = run(False)
    assert len(first) == 2
    assert run(False) == first
    run(True)


@each_mode
@pytest.mark.parametrize(("key_heads", "mesh_shape"), [(1, (2, 2)), (2, (1, 4))])
def test_fewer_key_heads_than_shards(key_heads, mesh_shape, mode):
    problem = samples.dense_attention(key_heads=key_heads)
    specs = specs_of(problem, key="b...", value="b...")
    check_stays_sharded(problem, make_mesh(mode, mesh_shape), specs)


@each_mode
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize(("key_heads", "mesh_shape"), [(1, (2, 2)), (2, (1, 4))])
def test_pages_with_fewer_key_heads_than_shards(key_heads, mesh_shape, implementation, mode):
    problem = samples.paged(key_heads=key_heads).replace(implementation=implementation)
    specs = specs_of(problem, key_pages="", value_pages="")
    check_on_mesh(problem, make_mesh(mode, mesh_shape), specs)


@each_mode
def test_gathered_pages_stay_sharded(mode):
    problem = samples.paged().replace(implementation="xla")
    check_stays_sharded(problem, make_mesh(mode), specs_of(problem))


@each_mode
def test_a_sharded_batch_appends_to_pages_that_it_shares(mode):
    problem = samples.append().replace(constants=(), forward_only=True)
    batch = {"new": "b.n.", "block_tables": "b.", "seq_lengths": "b", "query_seq_lengths": "b"}
    check_on_mesh(problem, make_mesh(mode), specs_of(problem, **batch))


@each_mode
@pytest.mark.parametrize("sample", serving.SAMPLES)
def test_a_serving_step_stays_sharded(sample, mode):
    step = serving.SAMPLES[sample]()
    check_stays_sharded(step, make_mesh(mode), specs_of(step, **serving.axes_of(step)))


@pytest.mark.parametrize("sample", ["ragged_float8", "padded_latent"])
def test_a_serving_step_under_shard_map(sample):
    step = serving.SAMPLES[sample]()
    specs = specs_of(step, **serving.axes_of(step))
    check_stays_sharded(step, make_mesh(AUTO), specs, shard_mapped(step, specs))


@pytest.mark.parametrize("sample", ["ragged_rules", "padded_rules"])
def test_a_serving_step_whose_rows_are_split(sample):
    step = serving.SAMPLES[sample]()
    axes = {"query": "bn." if "ragged" in sample else ".bn.", "block_tables": "", "seq_lengths": ""}
    specs = specs_of(step, **serving.axes_of(step) | axes | {"query_seq_lengths": ""})
    check_on_mesh(step, make_mesh(AUTO), specs)


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_ragged_tokens_are_quantised_where_their_heads_are(kind):
    problem, axes = serving.ragged_append()
    mesh, specs = make_mesh(EXPLICIT if kind == "explicit" else AUTO), specs_of(problem, **axes)
    function = shard_mapped(problem, specs) if kind == "shard_map" else problem.call
    with jax.set_mesh(mesh):
        written = jax.jit(function)(place(problem.arrays, specs[0], mesh))
    assert written.sharding.is_equivalent_to(NamedSharding(mesh, specs[1]), 4)
    serving.assert_same_bits(written, serving.appended(**problem.arrays))


def test_shard_map_with_one_key_head_for_all():
    problem = samples.dense_attention(key_heads=1)
    specs = specs_of(problem, key="b...", value="b...")
    check_stays_sharded(problem, make_mesh(AxisType.Auto), specs, shard_mapped(problem, specs))


@each_mode
@pytest.mark.parametrize("sample", [samples.softmax, samples.attention])
def test_the_other_arguments_may_arrive_unsharded(sample, mode):
    problem = sample()
    specs = specs_of(problem, **dict.fromkeys(list(problem.arrays)[1:], ""))
    check_on_mesh(problem, make_mesh(mode), specs)


@each_mode
def test_rows_of_dkv_chunks_stay_sharded(mode):
    problem = samples.dkv_chunks()
    specs = specs_of(problem, dqkv="b.n.", dkv_chunks="b..n.", output="b.n.")
    check_stays_sharded(problem, make_mesh(mode), specs)


@each_sample
@each_mode
def test_vmap_over_a_sharded_axis(mode, sample):
    inner = sample()
    main = next(iter(inner.arrays))
    arguments, output = specs_of(inner, "n")
    arguments[main], output = jax.tree.map(lambda spec: P("b", *spec), (arguments[main], output))
    check_stays_sharded(Mapped(inner, {main: 0}, size=4), make_mesh(mode), (arguments, output))


@each_mode
@pytest.mark.parametrize("broadcast", [False, True], ids=["own-patterns", "one-pattern"])
def test_sharding_leaves_the_dropout_pattern_unchanged(broadcast, mode):
    problem = samples.dense_attention().replace(
        dropout_rate=0.5, dropout_rng=np.uint32([3, 4]), broadcast_dropout=broadcast
    )
    check_stays_sharded(problem, make_mesh(mode), specs_of(problem))


def test_dropout_counts_from_zero_in_each_shard_of_a_shard_map():
    inner = samples.dense_attention().replace(dropout_rate=0.5, dropout_rng=np.uint32([3, 4]))
    problem = Mapped(inner, {"query": 0}, size=2)
    specs = dict.fromkeys(problem.arrays, P()) | {"query": P("b")}, (P("b"), P("b"))

    def on_one_example(arrays):
        outputs = inner.call(arrays | {"query": arrays["query"][0]})
        return jax.tree.map(lambda x: x[None], outputs)

    function = jax.shard_map(on_one_example, in_specs=(specs[0],), out_specs=specs[1])
    check_stays_sharded(problem, make_mesh(AxisType.Auto), specs, function)


@each_mode
@pytest.mark.parametrize(
    ("sample", "axes"),
    [
        (samples.softmax, {"scores": "b..n"}),
        (samples.softmax, {"scores": "b.n.", "output": "b.n."}),
        (samples.split_k, {"partials": "nb.."}),
        (samples.dkv_chunks, {"dkv_chunks": ".b.n."}),
        (samples.pad, {"x": "b..n", "output": "b..."}),
        (samples.dense_attention, {"key": "bn..", "value": "b..n"}),
        (samples.dense_attention, {"query": "bn..", "output": ("bn..", "bn.")}),
        (samples.merge, {"outputs": "b...n", "residuals": "b..."}),
    ],
    ids=["keys", "rows", "partials", "chunks", "head-size", "attention-keys", "queries", "parts"],
)
def test_other_sharded_axes_give_the_right_numbers(sample, axes, mode):
    problem = sample()
    specs = specs_of(problem, **axes)

    def function(arrays):
        """Nothing is promised about the output's sharding, which a cotangent has to match."""
        outputs = problem.call(arrays)
        return jax.sharding.reshard(outputs, specs[1]) if mode == AxisType.Explicit else outputs

    check_on_mesh(problem, make_mesh(mode), specs, function)


@pytest.mark.extension
@each_block
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_a_kernel_is_given_one_shard(manual, sample):
    problem, mesh = sample(), make_mesh(AxisType.Explicit)
    specs = specs_of(problem)
    function = shard_mapped(problem, specs) if manual else problem.call
    with jax.set_mesh(mesh):
        (launch,) = launches(function, place(problem.arrays, specs[0], mesh))
    shard_shape = NamedSharding(mesh, specs[1]).shard_shape(problem.expected.value.shape)
    assert np.prod(launch.result_shapes[0]) == np.prod(shard_shape)
    assert launch.result_shapes[0][:3] == shard_shape[:3]


@pytest.mark.gpu
@pytest.mark.parametrize("sample", [samples.softmax, samples.dense_attention])
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_kernels_run_on_a_mesh_of_one_gpu(manual, sample):
    problem = sample()
    specs = specs_of(problem)
    function = shard_mapped(problem, specs) if manual else None
    check_on_mesh(problem, make_mesh(AxisType.Explicit, (1, 1)), specs, function)
