"""The cuDNN back end: which passes take it, what it is asked to do, and on a GPU its numbers."""

import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from jax.sharding import PartitionSpec as P
from support.arrays import HALF_TYPES, Random
from support.lowering import lowered_text, unversioned
from support.meshes import AUTO, EXPLICIT, absent_gpus, make_mesh, place
from support.problem import Mapped, with_gradients
from support.strategies import attention_problem, with_first_features

import jax_fused
from jax_fused import dot_product_attention
from jax_fused._attention.backends.hopper import Hopper
from jax_fused._core import cudnn, target

pytestmark = pytest.mark.extension

SWITCH = "JAX_FUSED_KERNEL"
CUDNN = ["cudnn_forward", "cudnn_backward"]
PORTABLE = ["portable_forward", "portable_backward"]
MIXED = ["cudnn_forward", "portable_backward"]
ROWS = (2, 256, 4, 64)


def passes_in(text):
    names = {"__cudnn$fmhaSoftmax": CUDNN[0], "__cudnn$fmhaSoftmaxBackward": CUDNN[1]}
    found = re.findall(
        r'(?:custom_call @|custom_call_target=)"?(__cudnn\$\w+|jax_fused_\w+(?:ward|serving))\b',
        unversioned(text),
    )
    return [names.get(name) or name.removeprefix("jax_fused_") for name in found]


def passes(function, *arguments):
    return passes_in(lowered_text(function, *arguments))


def heads(query=ROWS, value=None, dtype="bfloat16"):
    value = value or query
    return [jax.ShapeDtypeStruct(x, dtype) for x in (query, (*value[:-1], query[-1]), value)]


def training(attend=dot_product_attention, **options):
    def step(*arrays):
        output, pullback = jax.vjp(functools.partial(attend, **options), *arrays)
        return pullback(output)

    return step


def problem(query=ROWS, value=None, dtype="bfloat16", **options):
    return attention_problem(Random(), query, value or query, dtype, **options)


@pytest.fixture
def use_cudnn(monkeypatch):
    """Sets the version that JAX finds. Lowering needs no more of the library than that."""

    def choose(number):
        monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: number)

    choose(91900)
    return choose


@pytest.fixture
def blackwell(lower_for, use_cudnn, monkeypatch):
    lower_for("10.0")
    gpus = target._cuda_devices(None)
    monkeypatch.setattr(target, "of_default_devices", lambda: target.of_gpus(gpus))


@pytest.mark.usefixtures("blackwell")
class TestChoice:
    @pytest.mark.parametrize(
        ("card", "switch", "expected"),
        [
            ("10.0", "", CUDNN),
            ("10.3", "", CUDNN),
            ("10.0", "portable", PORTABLE),
            ("9.0", "", ["light_forward", "hopper_backward"]),
            ("9.0", "cudnn", CUDNN),
            ("8.0", "", PORTABLE),
            ("12.0", "", PORTABLE),
        ],
    )
    def test_by_card_and_switch(self, card, switch, expected, lower_for, monkeypatch, recwarn):
        lower_for(card)
        monkeypatch.setenv(SWITCH, switch)
        assert passes(training(is_causal=True), *heads()) == expected
        assert not recwarn.list

    def test_cuda_means_our_own_kernels(self, monkeypatch):
        monkeypatch.setenv(SWITCH, "cudnn")
        attend = functools.partial(dot_product_attention, implementation="cuda")
        assert passes(training(attend), *heads()) == PORTABLE

        def with_a_tangent(*arrays):
            output, moved = jax.jvp(attend, arrays, arrays)
            return output + jax.lax.stop_gradient(moved)

        assert passes(training(with_a_tangent), *heads()) == ["portable_backward"]

    @pytest.mark.parametrize(
        ("options", "reason"),
        [
            ({"bias": np.zeros(256, "float32")}, "of bias"),
            ({"mask": np.ones(256, bool)}, "of mask"),
            ({"query_seq_lengths": np.int32([9, 0])}, "of query_seq_lengths"),
            ({"key_value_seq_lengths": np.int32([9, 0])}, "of key_value_seq_lengths"),
            ({"segment_ids": np.zeros(256, "int32")}, "of segment_ids"),
            ({"alibi_slopes": np.ones(4, "float32")}, "of alibi_slopes"),
            ({"sinks": np.ones(4, "float32")}, "of sinks"),
            ({"logits_soft_cap": 30}, "of logits_soft_cap"),
            ({"dropout_rate": 0.1, "dropout_rng": np.uint32([1, 2])}, "of dropout"),
            ({"score_mod": lambda s, b, h, i, j: 2 * s}, "of score_mod"),
            ({"mask_mod": lambda b, h, i, j: j < i}, "of mask_mod"),
            ({"return_max_logit": True}, "of return_max_logit"),
            ({"scale": np.array(0.5, "float32")}, "a scale that is"),
            ({"scale": -0.5}, "a scale that is"),
            ({"scale": 0}, "a scale that is"),
            ({"local_window_size": 9}, "end at the query"),
            ({"local_window_size": (9, None)}, "end at the query"),
            ({"is_causal": True, "query_offset": -1}, "no query_offset"),
            ({"is_causal": True, "query_offset": np.int32([0, 0])}, "no query_offset"),
        ],
        ids=lambda x: "-".join(x) if isinstance(x, dict) else "",
    )
    def test_options_that_it_refuses(self, options, reason):
        """`explain` traces the NumPy arrays."""
        (entry,) = jax_fused.explain(dot_product_attention, *heads(), **options)
        assert entry.backend != "cudnn"
        assert reason in entry.refusals["cudnn"]

    @pytest.mark.parametrize(
        ("arrays", "reason"),
        [
            (heads(dtype="float32"), "not float32"),
            (heads((2, 256, 4, 256)), "not 256 and 256"),
            (heads(ROWS, (2, 256, 4, 32)), "not 64 and 32"),
            (heads(ROWS, (2, 384, 4, 64)), "not 384 keys for 256"),
            (heads((2, 127, 4, 64)), "from 128 queries"),
            (heads((2**16, 128, 1, 8)), "2^16 examples"),
            (heads((64, 2**13, 32, 128)), "2^31 entries"),
        ],
    )
    def test_shapes_that_it_refuses(self, arrays, reason):
        (entry,) = jax_fused.explain(dot_product_attention, *arrays, is_causal=True)
        assert entry.backend != "cudnn"
        assert reason in entry.refusals["cudnn"]

    def test_few_queries_over_many_keys_are_split_unless_it_is_forced(self, monkeypatch):
        arrays = heads((1, 256, 4, 64), (1, 2**16, 4, 64))
        assert passes(dot_product_attention, *arrays) == ["portable_forward"]
        monkeypatch.setenv(SWITCH, "cudnn")
        assert passes(dot_product_attention, *arrays) == ["cudnn_forward"]

    @pytest.mark.parametrize(
        ("arrays", "options", "reason"),
        [
            (heads(), {"reproducible": True}, "no fixed order"),
            (heads(), {"return_residual": True}, "no gradient of the log-sum-exp"),
            (heads((2, 192, 4, 64), ROWS), {}, "not 192 and 256"),
            (heads(ROWS, (2, 257, 4, 64)), {}, "not 256 and 257"),
        ],
    )
    def test_backward_passes_that_it_refuses(self, arrays, options, reason):
        assert passes(training(**options), *arrays) == MIXED
        forward, backward = jax_fused.explain(training(**options), *arrays)
        assert (forward.backend, backward.backend) == ("cudnn", "portable")
        assert backward.is_backward and reason in backward.refusals["cudnn"]

    def test_packed_sequences_and_pages_keep_our_kernels(self):
        packed = training(jax_fused.packed_attention, cu_seqlens=np.int32([0, 99, 256]))
        assert passes(packed, *heads(ROWS[1:])) == PORTABLE
        tables = np.zeros((2, 1), "int32"), np.int32([256, 256])
        assert passes(jax_fused.paged_attention, *heads(), *tables) == ["portable_serving"]

    def test_vmap_is_one_call_and_copies_nothing(self):
        query, key, value = heads((3, *ROWS))
        assert passes(jax.vmap(training()), query, key, value) == CUDNN
        assert passes(jax.vmap(training(), (0, None, None)), query, *heads()[1:]) == PORTABLE

    @pytest.mark.parametrize("is_causal", [True, False])
    def test_a_ring_takes_it_only_where_positions_and_sums_do_not_matter(self, is_causal):
        mesh = make_mesh(AUTO, (2,), ("ring",), jax.devices("cpu"))
        ring = functools.partial(jax_fused.ring_attention, axis_name="ring", is_causal=is_causal)
        ring = jax.shard_map(ring, mesh=mesh, in_specs=P(None, "ring"), out_specs=P(None, "ring"))
        launched = passes(training(ring), *heads((2, 512, 4, 64)))
        assert set(launched) == set(PORTABLE if is_causal else MIXED)

    def test_an_exported_program_keeps_our_kernels(self):
        checks = jax_fused.export_checks()
        export = jax.export.export(jax.jit(training()), platforms=["cuda"], disabled_checks=checks)
        assert passes_in(export(*heads()).mlir_module()) == PORTABLE
        with pytest.warns(UserWarning, match="symbolic shape"):
            symbolic = export(*heads(jax.export.symbolic_shape("b, 256, 4, 64")))
        assert "__cudnn" not in symbolic.mlir_module()

    @pytest.mark.parametrize(("number", "reason"), [(91701, "not 9.17.1"), (0, "no cuDNN library")])
    def test_an_old_or_missing_library(self, number, reason, use_cudnn, monkeypatch):
        use_cudnn(number)
        assert passes(training(), *heads()) == PORTABLE
        assert reason in jax_fused.explain(dot_product_attention, *heads())[0].refusals["cudnn"]
        monkeypatch.setenv(SWITCH, "cudnn")
        with pytest.warns(UserWarning, match=f"{SWITCH} is 'cudnn', but .*{reason}"):
            assert passes(training(), *heads()) == PORTABLE

    def test_a_jax_that_calls_it_differently(self, monkeypatch):
        monkeypatch.setattr(jax_cudnn, "_dot_product_attention_bwd_impl", lambda query, novel: ())
        monkeypatch.setattr(cudnn, "_is_called_as_we_know", cudnn._is_called_as_we_know.__wrapped__)
        (entry,) = jax_fused.explain(dot_product_attention, *heads())
        assert entry.backend == "portable" and jax.__version__ in entry.refusals["cudnn"]

    def test_explain_says_what_has_never_been_run(self):
        explanation = jax_fused.explain(training(), *heads())
        assert [entry.backend for entry in explanation] == ["cudnn"]
        assert "tested on Hopper only, never on sm_100" in str(explanation)

    @pytest.mark.parametrize(
        "options",
        [{}, {"is_causal": True, "scale": 0.3}, {"is_causal": True, "local_window_size": (70, 0)}],
        ids=["dense", "causal", "window"],
    )
    def test_asks_of_cudnn_what_jax_nn_does(self, options, monkeypatch):
        def calls(attend):
            step = training(attend, **options)
            text = lowered_text(step, *heads(ROWS, (2, 256, 2, 64)))
            found = re.findall(r'(__cudnn\$\w+).*?backend_config = "(.*?)"(.*)', text)
            return sorted((a, json.loads(b.replace(r"\22", '"')), c) for a, b, c in found)

        ours = calls(dot_product_attention)
        monkeypatch.setattr(jax_cudnn, "check_is_flash_attention", lambda *_, **__: None)
        assert len(ours) == 2
        assert ours == calls(
            functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        )


@pytest.mark.absent_gpus
class TestOnAbsentGpus:
    @pytest.fixture(autouse=True)
    def forced(self, use_cudnn, monkeypatch, tmp_path):
        monkeypatch.setenv(SWITCH, "cudnn")
        self.dumps = tmp_path

    def compiled_text(self, function, arrays, specs):
        """The program as XLA has split it. Building cuDNN's plans comes later, and takes a card."""
        mesh = make_mesh(AUTO, devices=absent_gpus(90))
        layouts = [jax.NamedSharding(mesh, spec) for spec in specs]
        options = {
            "xla_gpu_autotune_level": 0,
            "xla_disable_hlo_passes": "cudnn-custom-call-compiler",
            "xla_dump_to": str(self.dumps),
            "xla_dump_hlo_pass_re": "spmd-partition",
        }
        try:
            jax.jit(function, in_shardings=layouts).lower(*arrays).compile(options)
        except jax.errors.JaxRuntimeError as error:
            # The XLA of JAX 0.12 builds the plans even though that pass is disabled.
            if "deviceless cuDNN compilation is not enabled" not in str(error):
                raise
        (dump,) = self.dumps.glob("*after_spmd-partitioning*.txt")
        return dump.read_text()

    def test_the_batch_and_the_heads_stay_split(self):
        text = self.compiled_text(training(is_causal=True), heads(), [P("b", None, "n")] * 3)
        assert passes_in(text) == CUDNN
        assert re.findall(r"= \(bf16\[([\d,]+)\].*__cudnn", text) == ["1,2,256,64"] * 2
        assert not re.findall("all-gather|all-to-all|collective-permute|all-reduce", text)

    def test_causal_queries_that_are_split_keep_our_kernels(self):
        """A shard has 256 queries and all 256 keys, so only its offset tells it from a whole."""
        attend = functools.partial(dot_product_attention, is_causal=True)
        text = self.compiled_text(attend, heads((2, 512, 4, 64), ROWS), [P(None, "b"), P(), P()])
        assert set(passes_in(text)) == {"light_forward"}


class TestAroundAStandIn:
    """On CPU devices, with plain JAX for cuDNN's two calls: the layouts, and vmap and meshes."""

    @pytest.fixture(autouse=True)
    def stand_in(self, monkeypatch):
        def logits(query, key, settings):
            key = key.repeat(query.shape[2] // key.shape[2], 2)
            scores = settings.scale * jnp.einsum("btnh,bsnh->bnts", query, key)
            ahead = jnp.arange(query.shape[1])[:, None] - jnp.arange(key.shape[1])[None]
            seen = (ahead >= 0) & (ahead < (settings.keys_in_window or 2**30))
            return jnp.where(seen[None, None], scores, -jnp.inf) if settings.is_causal else scores

        def weighted(query, key, value, lse, settings):
            weights = jnp.exp(logits(query, key, settings) - lse[..., None])
            value = value.repeat(query.shape[2] // value.shape[2], 2)
            return jnp.einsum("bnts,bsnh->btnh", weights, value), weights.sum(-1)

        def forward(*arrays, with_lse):
            (query, key, value), settings = (x.astype("float32") for x in arrays[:3]), arrays[3]
            lse = jax.nn.logsumexp(logits(query, key, settings), -1)
            output = weighted(query, key, value, lse, settings)[0].astype(arrays[0].dtype)
            self.seen.append(query.shape)
            return [output, lse] if with_lse else [output]

        def backward(*arrays):
            *operands, output, lse, d_output = (x.astype("float32") for x in arrays[:-1])
            _, pull = jax.vjp(functools.partial(weighted, lse=lse, settings=arrays[-1]), *operands)
            grads = pull((d_output, -(output * d_output).sum(-1).swapaxes(1, 2)))
            return [x.astype(arrays[0].dtype) for x in grads]

        self.seen = []
        forced = dataclasses.replace(target.Target(), prefers_cudnn=True, forces_cudnn=True)
        monkeypatch.setattr(target, "of_lowering", lambda *_: forced)
        monkeypatch.setattr(cudnn, "forward", forward)
        monkeypatch.setattr(cudnn, "backward", backward)
        with jax.default_device(jax.devices("cpu")[0]):
            yield
        assert self.seen

    def test_the_residual(self):
        shapes = (130, 4, 8), (140, 2, 8)
        problem(*shapes, return_residual=True, query_offset=5, forward_only=True).check()

    def test_vmap(self):
        inner = problem((2, 128, 2, 8), (2, 128, 1, 8), local_window_size=(40, 0), scale=0.7)
        Mapped(inner, {"query": 0, "key": 1, "value": 2}).check()
        assert self.seen == [(6, 128, 2, 8)]

    @pytest.mark.parametrize("mode", [AUTO, EXPLICIT], ids=["auto", "explicit"])
    def test_each_device_gets_its_shard(self, mode):
        own = problem((2, 128, 4, 8), (2, 128, 2, 8), is_causal=True)
        mesh, spec = make_mesh(mode, devices=jax.devices("cpu")), P("b", None, "n")
        arguments = place((own.arrays, own.cotangent), spec, mesh)
        with jax.set_mesh(mesh):
            own.check_results(*jax.jit(with_gradients(own.call))(*arguments))
        assert set(self.seen) == {(1, 128, 2, 8)}


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture(autouse=True)
    def as_on_blackwell(self, monkeypatch):
        """What cuDNN refuses goes to the portable kernels there."""
        if reason := cudnn.why_unusable():
            pytest.skip(reason)
        monkeypatch.setenv(SWITCH, "cudnn")
        monkeypatch.setattr(Hopper, "refusal", lambda *_: "a test stands in for Blackwell")

    def check(self, own, expected, function=None):
        function = function or own.call
        assert passes(with_gradients(function), own.arrays, own.cotangent) == expected
        own.check(function)

    @pytest.mark.parametrize("dtype", HALF_TYPES)
    @pytest.mark.parametrize(
        ("query", "value", "options"),
        [
            (ROWS, (2, 384, 4, 64), {"query_offset": 7}),
            ((384, 6, 128), (384, 2, 128), {"is_causal": True, "scale": 0.2}),
            ((2, 1, 512, 2, 128), (2, 1, 512, 1, 128), {"local_window_size": (130, 0)}),
            ((1, 256, 2, 192), (1, 256, 2, 128), {"is_causal": True}),
        ],
        ids=["dense", "grouped", "window", "latent"],
    )
    def test_both_passes(self, query, value, options, dtype):
        self.check(problem(query, value, dtype, **options), CUDNN)

    @pytest.mark.parametrize("size", [5, 26, 72])
    def test_odd_head_sizes(self, size):
        self.check(problem((1, 128, 3, size), is_causal=True), CUDNN)

    @pytest.mark.parametrize("left", [0, 254, 255])
    def test_the_narrowest_and_widest_windows(self, left):
        self.check(problem((1, 256, 2, 64), local_window_size=(left, 0)), CUDNN)

    @pytest.mark.parametrize(
        ("query", "value", "options"),
        [
            ((2, 197, 4, 64), (2, 261, 2, 64), {}),
            ((1, 333, 2, 128), None, {"local_window_size": (99, 0)}),
            (ROWS, None, {"is_causal": True, "return_residual": True}),
            (ROWS, None, {"reproducible": True}),
        ],
        ids=["odd", "odd-window", "residual", "reproducible"],
    )
    def test_our_backward_pass_follows_its_forward(self, query, value, options):
        self.check(problem(query, value, **options), MIXED)

    @pytest.mark.parametrize(
        ("length", "is_causal", "expected"),
        [(256, False, CUDNN), (256, True, CUDNN), (192, False, MIXED)],
    )
    def test_logits_near_1e4_of_either_sign(self, length, is_causal, expected):
        own = problem((1, length, 1, 16), is_causal=is_causal)
        self.check(with_first_features(own, np.resize([200, -200], length), 200), expected)

    @pytest.mark.parametrize("dtype", HALF_TYPES)
    def test_hidden_keys_get_no_weight_beside_logits_of_minus_1e6(self, dtype):
        """All of a row's logits are equal, so its output is the mean of the values that it sees."""
        query, key = (np.zeros((1, 200, 1, 64), dtype) for _ in range(2))
        query[..., 0], key[..., 0] = 1024, -1024
        value = Random().normal(key.shape, dtype)
        attend = functools.partial(dot_product_attention, scale=1, local_window_size=(150, 0))
        assert passes(attend, query, key, value) == ["cudnn_forward"]
        seen = np.tri(200) - np.tri(200, k=-151)
        means = seen @ value[0, :, 0].astype("float64") / seen.sum(1, keepdims=True)
        output = np.asarray(jax.jit(attend)(query, key, value), "float64")
        np.testing.assert_allclose(output[0, :, 0], means, atol=0.02)

    @pytest.mark.parametrize(
        ("name", "where"),
        [("query", np.s_[1]), ("key", np.s_[1]), ("key", np.s_[1, -1]), ("value", np.s_[1, 0])],
        ids=["queries", "keys", "last-key", "first-value"],
    )
    def test_a_nan_shows_in_its_own_example(self, name, where):
        arrays = problem().arrays
        arrays[name][where] = np.nan

        def run(arrays):
            output, pull, lse = jax.vjp(
                lambda x: dot_product_attention(**x, return_residual=True), arrays, has_aux=True
            )
            return output, pull(jnp.ones_like(output))[0]["query"], lse

        assert passes(run, arrays) == CUDNN
        results = [np.asarray(x, "float32") for x in jax.jit(run)(arrays)]
        assert all(np.isfinite(x[0]).all() for x in results)
        spoilt = [bool(np.isnan(x[1]).all()) for x in results]
        assert spoilt == [True, True, name != "value"]

    def test_vmap(self):
        inner = problem((2, 128, 2, 64), is_causal=True)
        self.check(Mapped(inner, {"query": 0, "key": 1, "value": 2}), CUDNN)

    def test_checkpoint_in_a_scan(self):
        own = problem(is_causal=True)

        def scanned(arrays):
            stacked = jax.tree.map(lambda x: x[:, None], arrays)
            return jax.lax.map(jax.checkpoint(own.call), stacked)[:, 0]

        assert set(passes(with_gradients(scanned), own.arrays, own.cotangent)) == set(CUDNN)
        own.check(scanned)

    def test_the_forward_pass_and_reproducible_gradients_repeat(self):
        own = problem((2, 1024, 4, 64), is_causal=True, reproducible=True)
        run = jax.jit(with_gradients(own.call))
        assert passes(run, own.arrays, own.cotangent) == MIXED
        first, second = (jax.tree.leaves(run(own.arrays, own.cotangent)) for _ in range(2))
        assert all(jnp.array_equal(*pair) for pair in zip(first, second, strict=True))
