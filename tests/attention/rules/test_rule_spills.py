"""What ptxas says of the kernels that NVRTC makes for common rules."""

import re

import jax
import jax.numpy as jnp
import pytest
from conftest import missing
from support.lowering import handlers, lowered_text

import jax_fused
from jax_fused import mods
from jax_fused._attention.rules import nvrtc, program
from jax_fused._attention.rules.instance import Instance

# A rule takes registers from kernels that have none to spare, so a few addresses may go to the
# stack. A spilled fragment of scores would take 128 bytes or more.
MOST_STACK_BYTES = 32

RULES = {
    "prefix": ((2,), "int32", lambda a: {"mask_mod": mods.prefix_lm(a)}),
    "gate": (
        (2, 4, 4096),
        "float32",
        lambda c: {"score_mod": lambda s, b, h, i, j: s + c[b, h, i] - c[b, h, j]},
    ),
    "table": (
        (4, 257),
        "float32",
        lambda t: {"score_mod": lambda s, b, h, i, j: s + t[h, jnp.clip(j - i, -128, 128) + 128]},
    ),
}


@pytest.mark.extension
@pytest.mark.parametrize(
    ("name", "size", "capability"),
    [("prefix", 128, "9.0"), ("gate", 128, "9.0"), ("table", 64, "9.0"), ("table", 64, "8.0")],
)
def test_no_fragment_spills_and_no_product_waits(name, size, capability, lower_for, monkeypatch):
    lower_for(capability)
    if reason := nvrtc.why_missing():
        missing(reason)
    logs = []

    def compile_verbosely(instance, target):
        build = program.build_for(instance, target.capability)
        # A result from the driver's cache would come with no log.
        logs.append(program.compile_instance(instance, build, "-Xptxas=-v", "--no-cache").log)
        return {}

    monkeypatch.setattr(program, "attributes", compile_verbosely)
    shape, dtype, rule = RULES[name]

    def loss(x, array):
        return jax_fused.dot_product_attention(x, x, x, **rule(array)).sum()

    rows = jax.ShapeDtypeStruct((2, 4096, 4, size), jnp.bfloat16)
    lowered_text(jax.grad(loss, (0, 1), allow_int=True), rows, jax.ShapeDtypeStruct(shape, dtype))
    lowered_text(
        lambda x, array: jax.jvp(lambda x: loss(x, array), (x,), (x,)),
        rows,
        jax.ShapeDtypeStruct(shape, dtype),
    )
    token = jax.ShapeDtypeStruct((2, 1, 4, size), jnp.bfloat16)
    decoding = handlers(
        lambda q, x, array: jax_fused.dot_product_attention(q, x, x, **rule(array)),
        token,
        rows,
        jax.ShapeDtypeStruct(shape, dtype),
    )
    assert decoding == ["decode_forward"]
    assert len(logs) == 4
    for log in logs:
        assert_lean(log)


@pytest.mark.extension
@pytest.mark.parametrize(
    ("family", "size", "is_backward"),
    [("hopper", 576, False), ("hopper", 576, True), ("hopper", 128, True), ("decode", 128, False)],
)
def test_nor_in_the_kernels_over_lists(family, size, is_backward):
    if reason := nvrtc.why_missing():
        missing(reason)
    sizes, is_by_key = (size, min(size, 512)), is_backward and size == 128
    instance = Instance(
        family, is_backward, "bfloat16", *sizes, has_lists=True, is_by_key=is_by_key
    )
    build = program.build_for(instance, (9, 0))
    assert_lean(program.compile_instance(instance, build, "-Xptxas=-v", "--no-cache").log)


def assert_lean(log):
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", log))) <= MOST_STACK_BYTES
    assert "serialized" not in log
