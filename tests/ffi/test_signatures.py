"""The handlers' names and signatures. Exported and cached programs rely on them, so they are fixed.

A handler that needs another signature needs another name. Attention's handlers take their buffers
and attributes by name, and there a name may be added but never changed.
"""

import jax
import numpy as np
import pytest
from support import samples
from support.arrays import Random
from support.lowering import RETIRED, launches
from support.parts import split_queries_by_hand
from support.problem import with_gradients, with_tangents
from support.strategies import attention_problem
from support.tour import Tour

import jax_fused
from jax_fused._attention import tile_map
from jax_fused._core import extension

WINDOW = {"window_left": "i64", "window_right": "i64"}
NORM_ROPE = {**dict.fromkeys(["keys", "skipped", "runs", "interleaved"], "i64"), "epsilon": "f64"}

# Operands, results and attributes.
SIGNATURES = {
    "softmax": (8, 2, WINDOW),
    "softmax_backward": (5, 2, WINDOW),
    "reduce_split_k": (4, 1, {"activation": "i64"}),
    "reduce_dkv_chunks": (3, 1, {}),
    "resize_rows": (1, 1, {"item_bytes": "i64"}),
    "tile_map": (1, 2, {}),
    "merge_attention": (2, 2, {"row_axes": "i64"}),
    "norm_rope_forward": (5, 1, NORM_ROPE),
    "norm_rope_backward": (6, 2, NORM_ROPE),
    "append_pages": (8, 1, {"heads_first": "i64"}),  # for one pool
}

BY_NAME = {
    "decode_forward_v3",
    "light_forward",
    "hopper_forward_v3",
    "hopper_backward",
    "portable_forward_v3",
    "portable_backward",
    "hopper_tangent",
    "portable_tangent",
    "short_forward",
    "short_backward",
}
SERVING = {"hopper_serving", "portable_serving"}
# The same for the calls of sparse attention, which the tour has none of.
SPARSE_SIGNATURES = {
    "choose_keys": (9, 3, dict.fromkeys(["keys", "block_keys", "page_size", "is_ragged"], "i64")),
    "list_map": (1, 4, dict.fromkeys(["queries", "keys", "block_queries", "block_keys"], "i64")),
}
SPARSE = {
    *("decode_lists", "hopper_lists", "portable_lists", "hopper_grid_forward"),
    *("hopper_lists_backward", "portable_lists_backward", "rule_map"),
}
# And for those that only large calls make.
BIAS_SIGNATURE = (1, 1, WINDOW | {"is_gradient": "i64"})
LARGE = {"reorder_bias", "hopper_quantized"}
SPARSE_ATTRIBUTES = {
    *("block_queries", "block_keys", "list_chunk", "list_run"),
    *(f"{a}_{b}" for a in ("grid", "box", "shift") for b in ("frames", "rows", "columns")),
}
OPERANDS = {
    *("query", "key", "value", "scale", "offset"),
    *("query_lengths", "query_starts", "query_segments", "query_ranges"),
    *("key_lengths", "key_starts", "key_segments", "key_ranges"),
    *("mask_classes", "mask_bits", "bias", "slopes", "sinks"),
    *("seed", "examples", "head_ids", "first_query", "block_tables"),
    *("output", "output_remainder", "lse", "split_lse", "d_output", "d_lse"),
    *("tangent_query", "tangent_key", "tangent_value"),
}
RESULTS = {
    *("output", "output_remainder", "lse", "split_lse", "workspace"),
    *("d_query", "d_key", "d_value", "d_bias", "d_slopes", "delta", "chunks"),
    *("tangent_output", "tangent_lse"),
}
ATTRIBUTES = {
    **WINDOW,
    **dict.fromkeys(
        ["dropout_threshold", "dropout_tie_limit", "page_size", "splits", "reproducible"], "i64"
    ),
    **dict.fromkeys(
        ["unscaled_d_query", "head_chunks", "query_chunks", "bias_in_fragments"], "i64"
    ),
    "clustered_splits": "i64",
    "light_decode": "i64",
    "soft_cap": "f32",
    "operands": "str",
    "results": "str",
}
# Those of other layouts and of serving, which have tests of their own.
OTHER_OPERANDS = {
    *("qkv", "qk", "tangent_qkv", "key_indices", "d_key_scores"),
    *("key_scales", "value_scales", "key_row_scales", "value_row_scales"),
    *("key_means", "balances", "value_means", "value_units"),
    *("long_queries", "long_keys", "earlier_results"),
}
OTHER_RESULTS = {
    *("d_qkv", "key_weights", "mask_classes", "mask_bits"),
    *("query_codes", "query_factors", "code_tiles"),
}
OTHER_ATTRIBUTES = dict.fromkeys(
    ["group_key_heads", "queries_heads_first", "keys_heads_first", "shares_prefixes"], "i64"
)

pytestmark = pytest.mark.usefixtures("hopper")


def test_the_extension_has_these_handlers():
    names = [check.is_custom_call() for check in jax_fused.export_checks()]
    expected = (*SIGNATURES, *BY_NAME, *SERVING, *SPARSE_SIGNATURES, *SPARSE, *LARGE, *RETIRED)
    assert sorted(names) == sorted(f"jax_fused_{x}" for x in expected)


def test_each_handler_is_called_with_its_signature():
    tour = Tour()
    calls = launches(tour.jitted(), tour.inputs)
    assert {call.target for call in calls} == {*SIGNATURES, *BY_NAME, *SERVING}
    for call in calls:
        if call.target in BY_NAME | SERVING:
            assert len(call.operands) == len(call.operand_shapes), call.target
            assert len(call.results) == len(call.result_shapes), call.target
            assert call.attribute_types.items() <= (ATTRIBUTES | OTHER_ATTRIBUTES).items(), (
                call.target
            )
        else:
            signature = len(call.operand_shapes), len(call.result_shapes), call.attribute_types
            assert signature == SIGNATURES[call.target], call.target


def test_the_extension_knows_every_name():
    known = extension.module()
    assert set(known.attention_operands) >= OPERANDS | OTHER_OPERANDS
    assert set(known.attention_results) >= RESULTS | OTHER_RESULTS
    assert set(known.attention_attributes) >= {*ATTRIBUTES, *SPARSE_ATTRIBUTES, *OTHER_ATTRIBUTES}


@pytest.mark.usefixtures("uncompiled")
def test_the_sparse_handlers_are_called_with_their_signatures():
    def attend(x):
        return jax_fused.dot_product_attention(
            x, x, x, key_indices=jax_fused.top_keys(x, x, 999)[0]
        )

    calls = launches(attend, jax.ShapeDtypeStruct((1, 2**14, 1, 128), "bfloat16"))
    found = {
        c.target: (len(c.operand_shapes), len(c.result_shapes), c.attribute_types) for c in calls
    }
    assert SPARSE_SIGNATURES.items() <= found.items()


def test_a_whole_bias_is_reordered_with_its_signature():
    shapes, bias = [(4, 200, 1, 8)] * 2, Random().normal((200, 200))
    problem = attention_problem(Random(), *shapes, "float16", bias=bias)
    calls = launches(with_gradients(problem.call), problem.arrays, problem.cotangent)
    assert [
        (len(call.operand_shapes), len(call.result_shapes), call.attribute_types)
        for call in calls
        if call.target == "reorder_bias"
    ] == [BIAS_SIGNATURE] * 2


def test_python_sends_those_names_and_no_empty_buffer(force_chunks, monkeypatch):
    def calls_of(problem):
        calls = launches(with_gradients(problem.call), problem.arrays, problem.cotangent)
        return [call for call in calls if call.target in BY_NAME]

    force_chunks(2, 1)
    dropout = {"dropout_rate": 0.25, "dropout_rng": np.uint32([1, 2])}
    problems = samples.fused_options().replace(**dropout), samples.packed(), samples.paged()
    calls = [call for problem in problems for call in calls_of(problem)]
    shapes, bias = [(4, 200, 1, 8)] * 2, Random().normal((200, 200))
    calls += calls_of(attention_problem(Random(), *shapes, "float16", bias=bias))
    dense = samples.dense_attention()
    calls += launches(with_tangents(dense.call), dense.arrays, dense.tangents())
    with split_queries_by_hand(monkeypatch, 2):
        shape = (1, 128, 2, 8), (1, 128, 1, 8)
        calls += calls_of(attention_problem(Random(), *shape, "float16", **dropout))
    assert {name for call in calls for name in call.operands} == OPERANDS
    assert {name for call in calls for name in call.results} == RESULTS
    assert {pair for call in calls for pair in call.attribute_types.items()} == {
        *ATTRIBUTES.items()
    }
    assert all(all(shape) for call in calls for shape in call.operand_shapes + call.result_shapes)


@pytest.mark.parametrize(
    ("kind", "name"), [("operands", "scale"), ("results", "output"), ("attributes", "splits")]
)
def test_python_refuses_to_send_a_name_that_the_extension_lacks(kind, name, monkeypatch):
    known = getattr(extension.module(), f"attention_{kind}")
    monkeypatch.setattr(extension.module(), f"attention_{kind}", [x for x in known if x != name])
    x = jax.ShapeDtypeStruct((1, 200, 2, 8), "float16")
    with pytest.raises(KeyError, match=f"no {kind} named.*{name}"):
        launches(jax_fused.dot_product_attention, x, x, x)


def test_both_languages_have_the_same_tiles_in_a_map():
    assert extension.module().map_tile == tile_map.TILE
