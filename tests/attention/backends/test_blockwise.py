"""The blockwise back end, in blocks so small that every option crosses their edges."""

import jax
import numpy as np
import pytest
from support import ring, samples
from support.arrays import Random
from support.lowering import largest_array, lowered_text
from support.problem import Mapped, with_gradients
from support.strategies import attention_problem, offsets_of, packed_problem

import jax_fused
from jax_fused._attention.backends import blockwise

QUERIES, KEYS = 101, 130


def options(random):
    return {
        "plain": {},
        "band": {"local_window_size": (30, 5), "query_offset": np.int32([-20, 40])},
        "lengths": {
            "query_seq_lengths": np.int32([0, 77]),
            "key_value_seq_lengths": np.int32([99, 41]),
            "sinks": random.normal(4),
        },
        "terms": {
            "bias": random.normal((1, 4, QUERIES, KEYS)),
            "alibi_slopes": random.uniform(4, 0, 0.1),
            "logits_soft_cap": 5.0,
            "scale": np.array(0.3, np.float32),
            "is_causal": True,
        },
        "large bias": {"bias": random.normal((2, 1, 1, KEYS)) - np.float32(3e5)},
        "masks": {
            "mask": random.mask((2, 1, QUERIES, KEYS)) & (np.arange(KEYS) < 80),
            "segment_ids": tuple(
                np.arange(2 * n, dtype=np.int32).reshape(2, n) % n // 45 for n in (QUERIES, KEYS)
            ),
        },
        "dropout": {"dropout_rate": 0.3, "dropout_rng": np.uint32([5, 6])},
    }


def problem_with(name, dtype="float32"):
    random = Random()
    chosen = options(random)[name] | {"precision": "highest", "return_residual": True}
    return attention_problem(random, (2, QUERIES, 4, 6), (2, KEYS, 2, 10), dtype, **chosen)


@pytest.mark.usefixtures("small_blocks")
class TestValues:
    @pytest.mark.parametrize("name", options(Random()))
    def test_options(self, name):
        problem = problem_with(name)
        (entry,) = jax_fused.explain(problem.call, problem.arrays)
        assert entry.backend == "blockwise"
        problem.check()

    @pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
    def test_types(self, dtype):
        problem_with("band", dtype).check()

    @pytest.mark.parametrize("name", ["band", "lengths", "masks", "dropout"])
    def test_the_merging_of_normalised_blocks(self, name, monkeypatch):
        """This is the way of a GPU, which the softmax's plain form lets a CPU take."""
        monkeypatch.setattr(blockwise, "_absorb", blockwise._absorb_by_kernel)
        problem_with(name).check()

    @pytest.mark.parametrize("name", ["band", "masks", "terms"])
    def test_weights_rounded_to_tf32_leave_the_residual_exact(self, name, monkeypatch):
        """A GPU multiplies them so, also in half precision."""
        grid = blockwise._Grid
        monkeypatch.setattr(blockwise, "_Grid", lambda *sides, is_tf32: grid(*sides, is_tf32=True))
        problem_with(name, "float16").replace(return_residual=True).check()

    def test_vmap_with_shared_operands(self):
        Mapped(problem_with("terms"), {"key": 0}, size=2).check()

    def test_packed_sequences_with_dropout(self):
        chosen = options(Random())["dropout"] | {"is_causal": True, "precision": "highest"}
        starts = offsets_of([50, 0, 3, 60])
        packed_problem(
            Random(), (120, 2, 8), (120, 1, 8), "float32", cu_seqlens=starts, **chosen
        ).check()

    def test_pages(self):
        samples.paged("float32").replace(precision="highest", local_window_size=4).check()

    def test_a_ring(self):
        problem = ring.full_problem(length=180)
        function = ring.sharded(ring.on_each_device(problem, "contiguous"), ring.cpu_mesh(ring=2))
        with jax.default_matmul_precision("highest"):
            problem.check(function)

    def test_it_takes_the_backward_pass_that_a_kernel_refuses(self):
        problem_with("terms", "float16").replace(reproducible=True).check()


@pytest.mark.parametrize(
    ("platform", "dtype"), [("cpu", "bfloat16"), ("tpu", "float32"), ("cuda", "float32")]
)
def test_long_sequences_train_in_linear_memory(platform, dtype):
    x = jax.ShapeDtypeStruct((1, 2**17, 4, 64), dtype)

    def attend(arrays):
        return jax_fused.dot_product_attention(
            *[arrays["x"]] * 3, is_causal=True, precision="highest"
        )

    def step(x, cotangent):
        return with_gradients(attend)({"x": x}, cotangent)

    assert largest_array(lowered_text(step, x, x, platform=platform)) <= 2 * x.size


@pytest.mark.usefixtures("small_blocks")
def test_blocks_that_the_band_hides_are_not_read():
    random = Random()
    query, key, value = (random.normal((1, 200, 1, 8)) for _ in range(3))
    value[:, 150:] = np.nan
    output = jax_fused.dot_product_attention(query, key, value, is_causal=True, precision="highest")
    assert np.isfinite(output[:, :100]).all()
