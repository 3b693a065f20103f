"""Values, gradients and collectives on a 2 x 2 mesh, of CPU devices unless there are four GPUs."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import samples
from support.lowering import launches
from support.problem import Mapped, with_gradients
from support.samples import each_block, each_sample

each_mode = pytest.mark.parametrize(
    "mode", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def make_mesh(mode, shape=(2, 2)):
    count = math.prod(shape)
    devices = jax.devices() if jax.device_count() >= count else jax.devices("cpu")
    return Mesh(np.reshape(devices[:count], shape), ("b", "n"), axis_types=(mode, mode))


def specs_of(problem, mesh_axes="bn", **overrides):
    """Shards the batch and the heads, and returns the specs of the arguments and the output."""
    axes = samples.AXES[problem.name] | overrides

    def spec(labels):
        return P(*(label if label in mesh_axes else None for label in labels))

    arguments = {name: jax.tree.map(spec, axes.get(name, "")) for name in problem.arrays}
    return arguments, jax.tree.map(spec, axes["output"])


def place(tree, specs, mesh):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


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


@pytest.mark.parametrize("sample", [samples.softmax, samples.split_k, samples.dense_attention])
@each_mode
def test_partially_manual_shard_map(mode, sample):
    problem = sample()
    function = shard_mapped(problem, specs_of(problem, "b"), axis_names={"b"})
    check_on_mesh(problem, make_mesh(mode), specs_of(problem), function)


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
    assert launch.result_shapes[0] == shard_shape


@pytest.mark.gpu
@pytest.mark.parametrize("sample", [samples.softmax, samples.dense_attention])
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_kernels_run_on_a_mesh_of_one_gpu(manual, sample):
    problem = sample()
    specs = specs_of(problem)
    function = shard_mapped(problem, specs) if manual else None
    check_on_mesh(problem, make_mesh(AxisType.Explicit, (1, 1)), specs, function)
