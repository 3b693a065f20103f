"""The handlers' names and signatures. Exported and cached programs rely on them, so they are fixed.

A handler that needs another signature needs another name.
"""

import pytest
from support.lowering import launches
from support.tour import Tour

import jax_fused

WINDOW = {"window_left": "i64", "window_right": "i64"}
ATTENTION = WINDOW | {"soft_cap": "f32", "dropout_threshold": "i64"}
FORWARD = 22, 4, ATTENTION | {"page_size": "i64", "splits": "i64"}
OF_BACKWARD = ["reproducible", "unscaled_d_query", "head_chunks", "query_chunks"]
BACKWARD = 27, 8, ATTENTION | dict.fromkeys(OF_BACKWARD, "i64")

# Operands, results and attributes.
SIGNATURES = {
    "softmax": (8, 2, WINDOW),
    "softmax_backward": (5, 2, WINDOW),
    "reduce_split_k": (4, 1, {"activation": "i64"}),
    "reduce_dkv_chunks": (3, 1, {}),
    "resize_rows": (1, 1, {"item_bytes": "i64"}),
    "tile_map": (1, 2, {}),
    "merge_attention": (2, 2, {"row_axes": "i64"}),
    "decode": FORWARD,
    "attention": FORWARD,
    "portable_attention": FORWARD,
    "attention_backward": BACKWARD,
    "portable_attention_backward": BACKWARD,
}

pytestmark = pytest.mark.usefixtures("hopper")


def test_the_extension_has_these_handlers():
    names = [check.is_custom_call() for check in jax_fused.export_checks()]
    assert sorted(names) == sorted(f"jax_fused_{name}" for name in SIGNATURES)


def test_each_handler_is_called_with_its_signature():
    tour = Tour()
    calls = launches(tour.jitted(), tour.inputs)
    assert {call.handler for call in calls} == set(SIGNATURES)
    for call in calls:
        signature = len(call.operand_shapes), len(call.result_shapes), call.attribute_types
        assert signature == SIGNATURES[call.handler], call.handler
