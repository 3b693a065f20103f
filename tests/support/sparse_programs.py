"""Programs for the ways of sparse attention that only large problems take."""

import jax.numpy as jnp

import jax_fused
from jax_fused import mods

SHAPE = 2, 2**14, 16, 128


def _by_rule(rule):
    return lambda x: jax_fused.dot_product_attention(x, x, x, mask_mod=rule)


def _by_lists(x):
    chosen, scores = jax_fused.top_keys(x, x, 1024)
    return jax_fused.dot_product_attention(x, x, x, key_indices=chosen).sum() + scores.sum()


def _is_in_a_disc(b, h, i, j):
    return jnp.square(i // 99 - j // 99) + jnp.square(i % 99 - j % 99) < 9


# Each is filed under a handler that its gradient calls on Hopper.
WAYS = {
    "hopper_grid_forward": _by_rule(mods.neighbourhood((64, 256), (17, 17))),
    "rule_map": _by_rule(_is_in_a_disc),
    "hopper_lists_backward": _by_rule(lambda b, h, i, j: (i // 64 * 7 + j // 64) % 10 == 0),
    "list_map": _by_lists,
}
