"""Attention's handlers refuse what they would otherwise ignore, as in a later release's program."""

import math

import jax
import numpy as np
import pytest
from support.lowering import unversioned

from jax_fused._attention.problem import Sizes
from jax_fused._core import extension

HANDLERS = [
    "decode_forward_v3",
    "hopper_forward_v3",
    "hopper_backward",
    "portable_forward_v3",
    "portable_backward",
]
ROWS, HEADS, SIZE = 8, 2, 16
ONES = np.ones((1, ROWS, HEADS, SIZE), "float16")

pytestmark = [pytest.mark.gpu, pytest.mark.extension]


@pytest.fixture(params=HANDLERS)
def handler(request):
    if "hopper" in request.param and (reason := extension.why_not_hopper(jax.devices()[:1])):
        pytest.skip(reason)
    return request.param


def call(handler, more_operands=(), **attributes):
    """All logits are zero, so the output is all ones, and so is the values' gradient."""
    operands = {"query": 0 * ONES, "key": ONES, "value": ONES}
    operands |= {"scale": np.float32([1]), "offset": np.int32([0])}
    names = ["output"]
    if handler.endswith("backward"):
        lse = np.full(ONES.shape[:-1], math.log(ROWS), "float32")
        operands |= {"output": ONES, "lse": lse, "d_output": ONES}
        names = ["d_value", "d_key", "d_query"]
    operands |= dict(more_operands)
    results = dict.fromkeys(names, jax.ShapeDtypeStruct(ONES.shape, ONES.dtype))
    sizes = Sizes(1, ROWS, ROWS, HEADS, HEADS, SIZE, SIZE, 0, 2)
    if size := extension.module().workspace_bytes(unversioned(handler), sizes, 1, False, False):
        results["workspace"] = jax.ShapeDtypeStruct((size // 4,), "float32")
    outputs = jax.ffi.ffi_call(f"jax_fused_{handler}", list(results.values()))(
        *operands.values(), operands=",".join(operands), results=",".join(results), **attributes
    )
    return np.asarray(outputs[0])


def refusal(message):
    # JAX reports a failed launch as either, depending on how it dispatched the call.
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


def test_a_call_may_leave_out_every_option(handler):
    np.testing.assert_allclose(call(handler), ONES, atol=2e-3)


def test_an_unknown_operand_is_named(handler):
    with refusal("doesn't know the name novelty"):
        call(handler, {"novelty": np.float32([1])})


def test_an_unknown_attribute_is_named(handler):
    with refusal("doesn't know the name novelty"):
        call(handler, novelty=np.int64(1))


def test_an_attribute_of_the_wrong_type_is_named(handler):
    with refusal("wrong type for the attribute soft_cap"):
        call(handler, soft_cap=np.int64(1))


def test_an_operand_that_is_not_read_is_named(handler):
    with refusal("doesn't take tangent_query"):
        call(handler, {"tangent_query": ONES})
