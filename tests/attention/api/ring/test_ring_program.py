"""What a ring does to get its numbers: transfers, skipped blocks, kernels and memory."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Var, jaxprs_in_params
from jax.sharding import AbstractMesh, AxisType
from support import oracle, ring
from support.lowering import handlers, largest_array, launches, lowered_text
from support.problem import with_gradients
from support.ring import LAYOUTS, cpu_mesh, full_problem, on_each_device, plain_problem

from jax_fused._attention.api.ring.schedule import Ring
from jax_fused._attention.backends import composed
from jax_fused._attention.primitives import Attention, AttentionBackward
from jax_fused._core.logits import Window

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def attention(problem, layout="contiguous", devices=4, wrap=lambda local: local):
    """On a mesh without devices, which may be of any size."""
    local = wrap(on_each_device(problem, layout))
    return ring.sharded(local, AbstractMesh((devices,), ("ring",), (AxisType.Auto,)))


def training(problem, *arguments, **keywords):
    """A function, then its arguments."""
    output = problem.arrays["query"][..., :1] * problem.arrays["value"][:, :, :1]
    return with_gradients(attention(problem, *arguments, **keywords)), problem.arrays, output


def traced(function, *arguments):
    return jax.make_jaxpr(function)(*arguments).jaxpr


def bodies(jaxpr):
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from bodies(inner)


def runs_of(name, jaxpr):
    """How often a primitive runs, with every condition true."""
    return sum(
        (equation.primitive.name == name)
        + equation.params.get("length", 1)
        * sum(runs_of(name, inner) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def is_block(equation):
    if equation.primitive.name == "cond":
        return any(is_block(e) for branch in equation.params["branches"] for e in branch.eqns)
    return equation.primitive in (Attention.primitive, AttentionBackward.primitive)


@each_layout
def test_each_transfer_starts_before_blocks_that_do_not_wait_for_it(layout):
    problem = plain_problem(is_causal=True)
    overlapped = []
    for body in bodies(traced(*training(problem, layout))):
        for start, transfer in enumerate(body.eqns):
            if transfer.primitive.name != "ppermute":
                continue
            waiting, is_overlapped = set(transfer.outvars), False
            for later in body.eqns[start + 1 :]:
                if any(isinstance(x, Var) and x in waiting for x in later.invars):
                    waiting.update(later.outvars)
                    if is_block(later):
                        break
                elif is_block(later):
                    is_overlapped = True
            overlapped.append(is_overlapped)
    # All but the last, which bring the gradients of each piece's keys and values home.
    homeward = 4 if layout == "zigzag" else 2
    assert len(overlapped) > 4 * homeward
    assert overlapped.count(False) == homeward


@pytest.mark.parametrize(
    ("layout", "options", "steps"),
    [
        ("contiguous", {}, 7),
        ("contiguous", {"is_causal": True}, 7),
        ("contiguous", {"local_window_size": 0}, 0),
        ("contiguous", {"local_window_size": (6, 0)}, 1),
        ("contiguous", {"local_window_size": (7, 0)}, 2),
        ("contiguous", {"local_window_size": (7, 1)}, 3),
        ("zigzag", {"local_window_size": (3, 0)}, 2),
    ],
)
def test_keys_go_no_further_than_the_window_reaches(layout, options, steps):
    problem = plain_problem(**options)
    program = traced(attention(problem, layout, devices=8), problem.arrays)
    assert runs_of("ppermute", program) == steps * (4 if layout == "zigzag" else 2)
    assert runs_of("all_gather", program) == 0


@pytest.mark.parametrize("slots", [1, 2])
def test_the_schedule_has_exactly_the_blocks_with_a_visible_key(slots):
    sides = [None, 0, 1, 3, 4, 8]
    for devices, keys, *window in itertools.product([2, 3, 6], [3, 5], sides, sides):
        schedule, pieces = Ring("ring", devices, slots, 3, keys, Window(*window)), devices * slots
        visible = oracle.visible_keys((pieces * 3, pieces * keys), local_window_size=tuple(window))
        wanted = np.argwhere(visible.reshape(pieces, 3, pieces, keys).any((1, 3)))
        held = ring.device_order(pieces, devices, LAYOUTS[slots - 1]).reshape(devices, slots)
        planned = [
            [held[device, query_slot], held[(device - shifts[step]) % devices, key_slot]]
            for shifts in (range(1), *schedule.sweeps())
            for (query_slot, key_slot), has_work in schedule.visibility(shifts).items()
            for step, device in np.argwhere(has_work)
        ]
        assert sorted(planned) == wanted.tolist(), schedule


@pytest.mark.parametrize(
    ("layout", "options", "counts"),
    [
        ("contiguous", {"is_causal": True}, [1, 2, 3]),
        ("zigzag", {"is_causal": True}, [7, 7, 7]),
        ("contiguous", {"segment_ids": [[0, 0, 0, 1, 2, 2]]}, [2, 2, 1]),
        ("contiguous", {"segment_ids": [[0, 0, 0, 1, 2, 2]], "is_causal": True}, [1, 2, 1]),
        ("contiguous", {"segment_ids": [[1, 1, 2, 2, 3, 0]]}, [1, 1, 1]),
        ("contiguous", {"segment_ids": [[0, 0, 128, 128, 256, 256]]}, [1, 1, 1]),
        ("contiguous", {"segment_ids": [[-5, 1, 2, 2, 3, -5]]}, [2, 1, 2]),
        ("contiguous", {"segment_ids": [[0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 1, 1]]}, [2, 3, 2]),
        ("zigzag", {"segment_ids": [[7, 7, 7, 8, 9, 9]]}, [6, 4, 4]),
    ],
)
def test_devices_run_only_the_blocks_that_are_not_hidden(monkeypatch, layout, options, counts):
    """In both passes. Each device's queries hold its number."""
    ran = collections.Counter()

    def counted(name):
        def lower(kernel, x, target):
            def count(operands):
                ran[name, int(np.asarray(operands["query"]).flat[0])] += 1
                return np.float32(0)

            zero = jax.pure_callback(count, jax.ShapeDtypeStruct((), jnp.float32), x)
            return {k: jnp.full(y.shape, zero, y.dtype) for k, y in kernel.shapes(x).items()}

        return lower

    monkeypatch.setattr(Attention, "lower", counted("forward"))
    monkeypatch.setattr(AttentionBackward, "lower", counted("backward"))
    numbers = np.arange(3, dtype="float32").repeat(2).reshape(1, 6, 1, 1).repeat(8, -1)
    if ids := options.get("segment_ids"):
        options, numbers = options | {"segment_ids": np.int32(ids)}, numbers.repeat(len(ids), 0)
    problem = plain_problem(query=numbers, key=numbers, value=numbers, **options)
    run = with_gradients(ring.sharded(on_each_device(problem, layout), cpu_mesh(ring=3)))
    jax.block_until_ready(jax.jit(run)(problem.arrays, numbers))
    for name in ("forward", "backward"):
        assert [ran[name, device] for device in range(3)] == counts


@each_layout
def test_the_program_does_not_grow_with_the_ring(layout):
    def size(devices):
        problem = plain_problem(length=256, is_causal=True)
        return sum(len(body.eqns) for body in bodies(traced(*training(problem, layout, devices))))

    assert size(128) == size(4)


def test_training_memory_per_device_falls_as_devices_are_added(monkeypatch):
    """On the composed path throughout. The blockwise one's memory is mostly its fixed blocks."""
    monkeypatch.setattr(composed, "_WEIGHTS_ON_A_CPU", 2**40)
    problem = plain_problem(length=2048)

    def peak(devices):
        function = ring.sharded(on_each_device(problem, "contiguous"), cpu_mesh(ring=devices))
        step = jax.jit(with_gradients(function)).lower(problem.arrays, problem.arrays["query"])
        return step.compile().memory_analysis().temp_size_in_bytes

    one, two, four = map(peak, (1, 2, 4))
    assert two < 0.8 * one  # Without the fused kernel, XLA keeps a few blocks of scores at once.
    assert four < 0.6 * two


def test_the_backward_pass_keeps_no_keys_of_other_devices():
    problem = plain_problem(is_causal=True)
    pullback = jax.eval_shape(
        lambda x: jax.vjp(attention(problem, devices=8), x)[1], problem.arrays
    )
    inputs = sum(x.size for x in problem.arrays.values())
    # A head has 8 entries, and its log-sum-exp is kept both whole and in two parts.
    output_and_lse = problem.arrays["query"].size * 11 // 8
    assert 0 <= sum(x.size for x in jax.tree.leaves(pullback)) - inputs - output_and_lse < 100


@each_layout
@pytest.mark.usefixtures("hopper", "large_tiles")
def test_on_hopper_both_passes_are_kernels_in_linear_memory(layout):
    problem = full_problem("bfloat16", length=16384)
    text = lowered_text(*training(problem, layout))
    assert "dot_general" not in text
    assert "@jax_fused_hopper_forward_v3(" in text
    assert "@jax_fused_hopper_backward(" in text
    assert largest_array(text) < (16384 // 8) ** 2


@pytest.mark.usefixtures("hopper", "large_tiles")
def test_on_hopper_the_backward_pass_runs_no_forward_kernel():
    problem = plain_problem("bfloat16", is_causal=True)
    forward = handlers(attention(problem), problem.arrays)
    assert set(forward) == {"hopper_forward"}

    def forward_launches(**keywords):
        return lowered_text(*training(problem, **keywords)).count("@jax_fused_hopper_forward_v3(")

    def checkpointed(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        return lambda local: jax.checkpoint(local, policy=policy)

    assert forward_launches() == len(forward)
    assert forward_launches(wrap=checkpointed()) == 2 * len(forward)
    saving = checkpointed("attention_output", "attention_residual")
    assert forward_launches(wrap=saving) == len(forward)


@pytest.mark.usefixtures("hopper", "large_tiles")
def test_on_hopper_fixed_slopes_cost_no_gradient():
    def backward_launches(problem):
        return [x for x in launches(*training(problem)) if x.handler == "hopper_backward"]

    learned = full_problem("bfloat16")
    fixed = learned.replace(constants=("alibi_slopes",))
    # With a cap, the slopes' gradient takes a launch of its own.
    assert len(backward_launches(learned)) == 2 * len(backward_launches(fixed)) > 0


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 640), ("float64", 8)])
@pytest.mark.usefixtures("hopper", "large_tiles")
def test_what_the_fused_kernel_cannot_take_is_composed_with_a_warning(dtype, size):
    problem = plain_problem(dtype, size=size)
    with jax.enable_x64(True), pytest.warns(UserWarning, match="composed path"):
        assert set(handlers(*training(problem, devices=2))) == {"softmax", "softmax_backward"}


@pytest.mark.usefixtures("hopper", "large_tiles")
class TestImplementation:
    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
    def test_xla_takes_no_kernel(self, dtype):
        problem = full_problem(dtype, implementation="xla", precision="highest")
        assert handlers(*training(problem)) == []

    def test_cuda_refuses_to_leave_the_kernels(self):
        problem = plain_problem(implementation="cuda", precision="highest")
        with pytest.raises(ValueError, match=r"implementation='cuda' can't run .* precision"):
            handlers(*training(problem))

    def test_reproducible_slopes_and_sinks_stay_in_the_kernels(self):
        problem = full_problem("bfloat16", implementation="cuda", reproducible=True)
        assert "dot_general" not in lowered_text(*training(problem))

    def test_the_kernels_get_the_options_of_one_device(self):
        options = {"dropout_rate": 0.1, "dropout_rng": np.uint32([1, 2]), "reproducible": True}
        problem = plain_problem("bfloat16", implementation="cuda", return_max_logit=True, **options)
        output = problem.arrays["query"]
        cotangent = (output, np.ones(output.shape[:-1], "float32"))
        found = launches(with_gradients(attention(problem)), problem.arrays, cotangent)
        assert {launch.handler for launch in found} == {"hopper_forward", "hopper_backward"}
        for launch in found:
            assert "seed" in launch.operands
            assert launch.handler == "hopper_forward" or "reproducible" in launch.attribute_types
