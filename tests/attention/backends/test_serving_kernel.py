"""The serving kernels: when they are chosen, what they are given, and what they compute."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import missing
from support import serving
from support.lowering import handlers, launches, lowered_text
from support.strategies import scaled

import jax_fused
from jax_fused._attention.rules import nvrtc, program
from jax_fused._core import target


def step(batch=4, queries=1, size=128, value_size=None, dtype="bfloat16", pages=None, width=64):
    """The shapes of a call with 32 heads over 8, in pages of 16."""
    return [
        jax.ShapeDtypeStruct((batch, queries, 32, size), dtype),
        jax.ShapeDtypeStruct((999, 16, 8, size), pages or dtype),
        jax.ShapeDtypeStruct((999, 16, 8, value_size or size), pages or dtype),
        jax.ShapeDtypeStruct((batch, width), jnp.int32),
        jax.ShapeDtypeStruct((batch,), jnp.int32),
    ]


def paged(**options):
    return lambda *arrays: jax_fused.paged_attention(*arrays, **options)


def ragged(query, *rest):
    starts = jnp.arange(len(query) + 1) * query.shape[1]
    return jax_fused.paged_attention(query.reshape(-1, *query.shape[2:]), *rest, cu_seqlens=starts)


def latent(query, keys, _, *rest):
    return jax_fused.paged_attention(query, keys, None, *rest, value_size=512)


FORMS = {
    "ragged": (ragged, step(queries=5)),
    "float8": (paged(key_scale=0.5), step(pages=serving.FLOAT8)),
    "scales": (paged(value_scale=np.ones(8)), step()),
    "latent": (latent, step(size=576)),
    "wide": (paged(), step(size=512)),
    "reproducible": (paged(reproducible=True), step()),
}


@pytest.mark.usefixtures("hopper")
class TestLowering:
    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize(("capability", "family"), [("9.0", "hopper"), ("8.0", "portable")])
    def test_one_call_reads_the_pool_in_place(self, form, capability, family, lower_for, recwarn):
        lower_for(capability)
        function, arrays = FORMS[form]
        (launch,) = launches(function, *arrays)
        assert launch.handler == f"{family}_serving"
        assert launch.operands["key"][-3:] == (999 * 16, *arrays[1].shape[2:])
        assert ("value" in launch.operands) == (form != "latent")
        assert not recwarn

    def test_float32_and_the_other_switch_give_the_portable_kernel(self, monkeypatch):
        assert handlers(ragged, *step(dtype="float32")) == ["portable_serving"]
        monkeypatch.setenv(target.SWITCH, "portable")
        assert handlers(ragged, *step()) == ["portable_serving"]

    @pytest.mark.parametrize(
        ("sizes", "handler"),
        [
            ({"batch": 4}, "decode_forward"),
            ({"batch": 1, "width": 8192}, "decode_forward"),
            ({"batch": 256, "width": 8192}, "hopper_serving"),
            ({"queries": 2048, "width": 512}, "hopper_serving"),
        ],
    )
    def test_only_large_steps_pay_for_a_plan(self, sizes, handler):
        assert handlers(paged(), *step(**sizes)) == [handler]

    def test_the_workspace_does_not_follow_the_table(self):
        (launch,) = launches(ragged, *step(batch=256, queries=8, width=65536))
        assert 4 * launch.results["workspace"][-1] < 33 << 20

    @pytest.mark.parametrize(
        ("arrays", "reason"),
        [
            (step(size=640), "keys of up to 576 and values of up to 512, not 640 and 640"),
            (step(size=576), "not 576 and 576"),
            (step(size=20), "multiples of 8, not 20"),
            (step(size=72, pages=serving.FLOAT8), "multiples of 16, not 72"),
            (step(dtype="float32", pages=serving.FLOAT8), "queries, not float32"),
            (step(dtype="float32", size=512), "in float32 .*512"),
        ],
    )
    def test_a_refusal_says_why(self, arrays, reason):
        with pytest.raises(ValueError, match=reason):
            handlers(paged(reproducible=True, implementation="cuda"), *arrays)
        with pytest.warns(UserWarning, match=f"pagewise.*{reason}"):
            assert handlers(paged(reproducible=True), *arrays) == []

    @pytest.mark.parametrize(
        ("rules", "size", "capability"),
        [(("draft_tree",), 128, "9.0"), (("traced_window", "distance"), 64, "8.0")],
    )
    def test_rules_compile_with_no_spilled_fragment(
        self, rules, size, capability, lower_for, monkeypatch
    ):
        lower_for(capability)
        if reason := nvrtc.why_missing():
            missing(reason)
        logs = []

        def compile_verbosely(instance, where):
            build = program.build_for(instance, where.capability)
            logs.append(program.compile_instance(instance, build, "-Xptxas=-v", "--no-cache").log)
            return {}

        monkeypatch.setattr(program, "attributes", compile_verbosely)
        case = serving.case([4, 1], [300, 77], head_size=size, rules=rules, implementation="cuda")
        lowered_text(case.call, case.arrays)
        (log,) = logs
        assert max(map(int, re.findall(r"(\d+) bytes stack frame", log))) <= 32
        assert "serialized" not in log


@pytest.fixture(params=["fastest", "portable"])
def each_family(request, monkeypatch):
    monkeypatch.setenv(target.SWITCH, request.param)


@pytest.mark.gpu
@pytest.mark.usefixtures("each_family")
class TestResults:
    @pytest.mark.parametrize("seed", range(scaled(8)))
    @pytest.mark.parametrize("form", serving.HEAD_FORMS)
    def test_sweep_of_heads(self, form, seed):
        dtype = ("bfloat16", "float16")[seed % 2]
        serving.random_case(seed, dtype, form, with_rules=False).check("cuda")

    @pytest.mark.parametrize("seed", range(scaled(6)))
    def test_sweep_of_float32(self, seed):
        serving.random_case(seed, "float32", with_rules=False, ragged=True).check("cuda")

    @pytest.mark.parametrize("seed", range(scaled(8)))
    def test_sweep_of_rules(self, seed):
        serving.random_case(seed, with_rules=True).check("cuda")

    @pytest.mark.parametrize("float8", [False, True])
    @pytest.mark.parametrize("others", [300, 1100])
    def test_one_long_sequence_among_many(self, others, float8):
        """The plan has 256 threads, and keeps the demands of the first 1,024 sequences."""
        lengths = [*np.arange(others) % 37, 9000]
        new = np.minimum(lengths, 1)
        options = {"float8": float8, "scales": "heads", "sinks": np.float32([1, 5, 9, 13])}
        serving.case(new, lengths, **options).check("cuda")

    @pytest.mark.parametrize("float8", [False, True])
    @pytest.mark.parametrize(
        ("page_size", "head_size", "dtype"),
        [(8, 48, "float16"), (24, 128, "bfloat16"), (12, 128, "float16"), (256, 208, "bfloat16")],
    )
    def test_items_of_few_and_of_many_rows_in_turn(self, page_size, head_size, dtype, float8):
        """There are more items than blocks, and pages go in boxes where their size allows."""
        new = np.resize([1, 70, 3, 1, 5, 4, 20], 80)
        lengths = new + np.resize([0, 130, 300, 256, 511], 80)
        serving.case(
            new,
            lengths,
            heads=8,
            head_size=head_size,
            page_size=page_size,
            dtype=dtype,
            float8=float8,
            scales="heads",
            sinks=np.linspace(-1, 6, 8, dtype=np.float32),
        ).check("cuda")

    @pytest.mark.parametrize("float8", [False, True])
    @pytest.mark.parametrize(
        ("page_size", "head_size", "latent"),
        [(16, 64, False), (32, 128, False), (128, 256, False), (16, 576, True)],
    )
    def test_long_runs_of_whole_steps(self, page_size, head_size, latent, float8):
        """A warp looks up 32 boxes at once. The first sequence lacks a page in mid-run."""
        sizes = {"page_size": page_size, "head_size": head_size, "heads": 16, "key_heads": 1}
        sizes |= {"latent": True, "value_size": 512} if latent else {}
        case = serving.case([9, 20, 11], [3000, 4500, 2777], float8=float8, **sizes)
        tables = case.arrays["block_tables"].copy()
        tables[0, 1500 // page_size] = -1
        case.replace(block_tables=tables).check("cuda")

    @pytest.mark.parametrize("power", [-30, -17, 17])
    @pytest.mark.parametrize("new", [1, 40])
    def test_queries_beyond_float16_over_float8_pages(self, new, power):
        case = serving.case([new, new], [700, 90], float8=True, head_size=128)
        query = case.arrays["query"]
        scaled_query = (query.astype(np.float32) * 2.0**power).astype(query.dtype)
        case.replace(query=scaled_query, scale=2.0**-power / 8).check("cuda")

    def test_a_draft_tree_over_float8_pages(self):
        options = {"float8": True, "scales": "scalar", "rules": ("draft_tree", "distance")}
        serving.case([7, 1, 12], [600, 300, 140], head_size=128, **options).check("cuda")

    def test_a_reproducible_token_has_the_same_bits_alone(self):
        case = serving.case(1, [5000, 40, 2100], ragged=False, head_size=64, reproducible=True)
        alone = case.arrays | {x: case.arrays[x][2:] for x in ("query", "seq_lengths")}
        alone["block_tables"] = case.arrays["block_tables"][2:, :132]
        run = jax.jit(case.replace(implementation="cuda").call)
        for crowded, own in zip(run(case.arrays), run(alone), strict=True):
            np.testing.assert_array_equal(crowded[2:], own)

    @pytest.mark.parametrize("float8", [False, True])
    def test_ids_lengths_and_offsets_may_be_anything(self, float8):
        case = serving.case([3, 1, 40, 2], [700, 90, 40, 333], float8=float8, head_size=64)
        # No slot holds NaN, so only a missing page can give one.
        names = "query", "key_pages", "value_pages"
        finite = {x: np.where(np.isnan(case.arrays[x]), 0, case.arrays[x]) for x in names}
        tables = case.arrays["block_tables"].copy()
        tables[:, ::9] = np.resize([-(2**31), -1, 2**31 - 1, 65536], tables[:, ::9].shape)
        tables[2, 3:] = np.arange(tables.shape[1] - 3)
        case.replace(
            **{name: array.astype(case.arrays[name].dtype) for name, array in finite.items()},
            block_tables=tables,
            seq_lengths=np.int32([700, -(2**31), 2**31 - 1, 333]),
            cu_seqlens=np.int32([-5, 3, 4, 44, 2**31 - 1]),
        ).check("cuda")
