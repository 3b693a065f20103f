"""Calls outside `jit`: one dispatch, no new program for a new number, and the same checks."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import oracle
from support.arrays import Random

import jax_fused

X = Random().normal((2, 20, 2, 8))
attend = jax_fused.dot_product_attention


@contextlib.contextmanager
def counting_programs():
    events = []

    def note(event, _, **__):
        events.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


CALLS = {
    "plain": lambda scale: attend(*[jnp.asarray(X)] * 3, scale=scale),
    "lengths on the host": lambda scale: attend(X, X, X, scale=scale, query_seq_lengths=[20, 20]),
    "packed": lambda scale: jax_fused.packed_attention(X[0], X[0], X[0], [0, 20], scale=scale),
    "projection": lambda scale: jax_fused.qkv_attention(np.tile(X, (3, 1)), scale=scale),
    "paged": lambda scale: jax_fused.paged_attention(
        X, X, X, [[0], [1]], [20, 20], scale=scale, is_causal=False
    ),
    "under vjp": lambda scale: jax.vjp(lambda x: attend(x, x, x, scale=scale), X)[0],
}


@pytest.mark.parametrize("call", CALLS)
def test_a_new_scale_compiles_nothing(call):
    with counting_programs() as first:
        jax.clear_caches()
        CALLS[call](0.5)
    with counting_programs() as later:
        output = CALLS[call](0.125)
    assert first and not later
    rows = X[0] if call == "packed" else X
    oracle.dot_product_attention(rows, rows, rows, scale=0.125)[0].check(output)


def test_a_call_is_one_program_for_every_offset():
    x = jnp.asarray(X)
    jax.clear_caches()
    with counting_programs() as events:
        outputs = [attend(x, x, x, is_causal=True, query_offset=offset) for offset in (3, -2)]
    assert len(events) == 1
    oracle.dot_product_attention(X, X, X, is_causal=True, query_offset=-2)[0].check(outputs[1])


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"scale": 1.0}, {"scale": float("nan")}, "scale must be finite"),
        ({"query_offset": 1}, {"query_offset": 2**31}, "query_offset must lie"),
        (
            {"query_seq_lengths": np.int32([1, 2])},
            {"query_seq_lengths": np.int32([1, 21])},
            "query_seq_lengths must lie",
        ),
        ({"local_window_size": 1}, {"local_window_size": 1.0}, "local_window_size"),
    ],
)
def test_an_earlier_call_hides_no_error(good, bad, message):
    attend(X, X, X, **good)
    with pytest.raises((TypeError, ValueError), match=message):
        attend(X, X, X, **bad)


def test_a_changed_closure_is_seen():
    reach = 3

    def near(b, h, i, j):
        return abs(i - j) <= reach

    attend(X, X, X, mask_mod=near)
    reach = 5
    oracle.dot_product_attention(X, X, X, local_window_size=5)[0].check(
        attend(X, X, X, mask_mod=near)
    )
