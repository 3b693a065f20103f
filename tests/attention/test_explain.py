"""jax_fused.explain: the back end of each attention call, and why it is no other."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import samples
from support.lowering import handlers, launches_in, lowered_text

import jax_fused
from jax_fused import dot_product_attention, explain
from jax_fused._core import target

ORDER = ["decode", "hopper", "portable", "composed", "blockwise"]
MACHINES = {
    "h100": target.Target(),
    "a100": target.Target(
        why_not_hopper="the Hopper kernel needs sm_90, not A100",
        capability=(8, 0),
        multiprocessors=108,
    ),
    "cpu": target.of_platforms(["cpu"]),
}


@pytest.fixture
def use(monkeypatch, hopper):
    """Sets the default devices, which are at first an H100."""

    def choose(machine):
        monkeypatch.setattr(target, "of_default_devices", lambda: MACHINES[machine])

    choose("h100")
    return choose


on_an_h100 = pytest.mark.usefixtures("use")


# Short rows stand for decoding here, and longer ones for the persistent kernel's work.
pytestmark = pytest.mark.usefixtures("long_kernels", "persistent_kernel")


def rows(length=256, dtype="bfloat16", size=64):
    return jax.ShapeDtypeStruct((2, length, 4, size), dtype)


def attend(x, **options):
    return dot_product_attention(x, x, x, **options)


def loss(x, **options):
    return attend(x, **options).sum(dtype="float32")


def backends(*arguments, **keywords):
    return [entry.backend for entry in explain(*arguments, **keywords)]


@pytest.mark.parametrize(
    ("machine", "x", "options", "backend", "reasons"),
    [
        ("h100", rows(1), {}, "decode", {}),
        ("a100", rows(1, "float32"), {}, "decode", {}),
        ("h100", rows(), {}, "hopper", {"decode": "up to 128 queries"}),
        ("a100", rows(), {}, "portable", {"hopper": "not A100"}),
        ("h100", rows(dtype="float32"), {}, "portable", {"hopper": "not float32"}),
        ("h100", rows(size=640), {}, "composed", {"portable": "values of up to 512, not 640"}),
        ("h100", rows(dtype="float32"), {"precision": "highest"}, "composed", {"portable": "TF32"}),
        ("h100", rows(), {"implementation": "xla"}, "composed", {"hopper": "is 'xla'"}),
        ("h100", rows(256, "float32", 192), {}, "composed", {"portable": "is faster"}),
        ("h100", rows(256, "float32", 192), {"implementation": "cuda"}, "portable", {}),
        ("h100", rows(2**15, size=640), {}, "blockwise", {"composed": "8,589,934,592 weights"}),
        ("cpu", rows(), {}, "composed", {"portable": "NVIDIA GPU, not cpu"}),
        ("cpu", rows(2**15), {}, "blockwise", {"hopper": "not cpu", "composed": "in memory"}),
    ],
)
def test_the_back_end_and_each_preferred_ones_reason(machine, x, options, backend, reasons, use):
    use(machine)
    (entry,) = explain(attend, x, **options)
    assert entry.backend == backend
    assert list(entry.refusals) == ORDER[: ORDER.index(backend)]
    assert all(entry.refusals.values())
    for name, reason in reasons.items():
        assert reason in entry.refusals[name]


def test_the_default_device_is_asked():
    with jax.default_device(jax.devices("cpu")[0]):
        (entry,) = explain(attend, rows())
    assert entry.backend == "composed"
    assert "not cpu" in entry.refusals["portable"] or "extension" in entry.refusals["portable"]


@pytest.mark.parametrize(("machine", "capability"), [("h100", "9.0"), ("a100", "8.0")])
@pytest.mark.parametrize("sample", [samples.fused_options, samples.packed, samples.paged])
def test_it_names_the_kernel_that_is_lowered(sample, machine, capability, use, lower_for):
    use(machine)
    lower_for(capability)
    problem = sample()
    (backend,) = backends(problem.call, problem.arrays)
    assert handlers(problem.call, problem.arrays)[-1] == f"{backend}_forward"


@on_an_h100
class TestArguments:
    def test_arrays_and_their_shapes_give_one_answer(self):
        x = np.zeros(rows().shape, "bfloat16")
        assert explain(attend, x) == explain(attend, jnp.asarray(x)) == explain(attend, rows())
        assert backends(attend, x) == ["hopper"]

    def test_an_entry_has_the_shapes_of_its_call(self):
        (entry,) = explain(dot_product_attention, rows(300), rows(77), value=rows(77))
        assert (entry.query_shape, entry.key_shape) == ((2, 300, 4, 64), (2, 77, 4, 64))

    def test_what_is_no_array_is_passed_as_it_is(self):
        def model(inputs, layers, *, function):
            x = inputs["x"]
            for _ in range(layers):
                x = function(x, is_causal=inputs["causal"], implementation=inputs["kind"])
            return x

        inputs = {"x": rows(), "causal": True, "kind": "xla"}
        assert backends(model, inputs, 3, function=attend) == ["composed"] * 3

    def test_nothing_runs_and_nothing_warns(self, recwarn):
        ran = []

        def model(x):
            jax.debug.callback(lambda: ran.append(True))
            return attend(x)

        assert backends(model, rows(size=640)) == ["composed"]
        jax.effects_barrier()
        assert not ran
        assert not recwarn.list

    def test_what_is_no_function_is_refused(self):
        with pytest.raises(TypeError, match="function must be callable, got 3"):
            explain(3)


def in_a_scan(function):
    return lambda x: jax.lax.scan(lambda x, _: (function(x), None), x, length=3)[0]


def in_a_branch(function):
    return lambda x: jax.lax.cond(x.sum() > 0, function, lambda x: x, x)


def differentiated(function):
    return jax.grad(lambda x: function(x).sum(dtype="float32"))


def mapped(function):
    return lambda x: jax.vmap(function)(jnp.stack([x, x]))[0]


def nested(function):
    return jax.jit(differentiated(in_a_scan(jax.jit(function))))


@on_an_h100
class TestCalls:
    @pytest.mark.parametrize(
        "wrap", [jax.jit, jax.checkpoint, in_a_scan, in_a_branch, differentiated, mapped, nested]
    )
    @pytest.mark.parametrize(("size", "backend"), [(64, "hopper"), (640, "composed")])
    def test_a_call_is_found_once_inside(self, size, backend, wrap):
        assert backends(wrap(attend), rows(size=size)) == [backend]

    @pytest.mark.parametrize(("size", "backend"), [(64, "hopper"), (640, "composed")])
    def test_a_gradient_that_needs_no_output_still_shows_the_call(self, size, backend):
        assert backends(jax.grad(loss), rows(size=size)) == [backend]

    def test_calls_come_in_order(self):
        def model(x):
            return attend(jax.jit(attend)(attend(x.astype("float32")).astype(x.dtype))[:, :1])

        assert backends(model, rows()) == ["portable", "hopper", "decode"]

    def test_other_functions_and_dead_calls_have_no_entry(self):
        assert explain(jax_fused.masked_softmax, rows()) == ()
        assert explain(lambda x: (attend(x), x)[1], rows()) == ()

    def test_a_backward_pass_has_an_entry_only_if_it_leaves_the_kernels(self):
        def of_slopes(x, slopes, **options):
            return loss(x, score_mod=lambda s, b, h, i, j: s - slopes[h] * (i - j), **options)

        arguments = rows(), np.ones(4, "float32")
        forward, backward = explain(jax.grad(of_slopes, 1), *arguments, reproducible=True)
        assert (forward.backend, forward.is_backward) == ("hopper", False)
        assert (backward.backend, backward.is_backward) == ("blockwise", True)
        assert "reproducible=True" in backward.refusals["portable"]
        assert backends(jax.grad(of_slopes, 1), *arguments) == ["hopper"]
        assert backends(jax.grad(of_slopes, 0), *arguments, reproducible=True) == ["hopper"]
        table = str(explain(jax.grad(of_slopes, 1), *arguments, reproducible=True))
        assert "2 (backward)" in table


@on_an_h100
def test_it_prints_as_a_table():
    def model(x):
        plain = functools.partial(attend, implementation="xla")
        return attend(x[:, :1]), attend(x.astype("float32")), plain(x)

    explanation = explain(model, rows())
    assert str(explanation) == repr(explanation)
    assert str(explanation).splitlines() == [
        "call  query            key              back end  plan               passed over",
        "1     [2, 1, 4, 64]    [2, 1, 4, 64]    decode    tiles of 16 x 128",
        "2     [2, 256, 4, 64]  [2, 256, 4, 64]  portable  tiles of 128 x 64  "
        "decode: the decode kernel takes up to 128 queries",
        " " * 69 + "hopper: the Hopper kernel takes float16 and bfloat16, not float32",
        "3     [2, 256, 4, 64]  [2, 256, 4, 64]  composed                     "
        "decode, hopper, portable: implementation is 'xla'",
    ]


@pytest.mark.usefixtures("hopper")
class TestANamedCard:
    @pytest.mark.parametrize(
        ("card", "backend"), [("H100", "hopper"), ("A100", "portable"), ("B200", "cudnn")]
    )
    def test_it_need_not_be_here(self, card, backend, use):
        use("cpu")
        explanation = explain(attend, rows(4096, size=128))
        assert [entry.backend for entry in explanation] == ["blockwise"]
        assert [entry.backend for entry in explanation.on(card)] == [backend]

    def test_the_plan_is_what_is_launched(self):
        query, key = rows(256), rows(65536)
        (entry,) = explain(dot_product_attention, query, key, key).on("H100")
        text = lowered_text(dot_product_attention, query, key, key)
        (launch,) = launches_in(text)
        assert entry.launch.splits > 1
        assert f"splits = {entry.launch.splits} " in text
        assert 4 * math.prod(launch.results["workspace"]) == entry.launch.workspace_bytes

    def test_a_smaller_card_splits_less(self):
        explanation = explain(dot_product_attention, rows(256), rows(65536), rows(65536))
        small, large = (explanation.on(card)[0].launch.splits for card in ("L4", "L40S"))
        assert small < large

    @pytest.mark.parametrize("card", ["h100", "", 90, None, ["H100"]])
    def test_an_unknown_one_is_refused(self, card):
        with pytest.raises(ValueError, match="card must be one of 'A100'"):
            explain(attend, rows()).on(card)
