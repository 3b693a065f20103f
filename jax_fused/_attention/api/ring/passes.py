"""The forward and backward pass of a ring, on one device's operands.

Every transfer comes before the blocks that it overlaps, and none of those reads what it brings.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._attention import dropout, remainder
from jax_fused._attention.api.ring import split
from jax_fused._attention.api.ring.schedule import HOME, Block, Ring, may_share_a_segment
from jax_fused._attention.operands import Operands, operand
from jax_fused._attention.primitives import Attention
from jax_fused._attention.problem import Options
from jax_fused._attention.rules.hoist import Hoisted
from jax_fused._attention.rules.operands import Traced, hoisted_values
from jax_fused._core import broadcast, checks, logits, sharding
from jax_fused._core.primitive import Arrays, present

Pieces = list[Arrays]

# The sequence axis of each array that has one, by whether it stays or travels.
_OF_QUERIES = {
    "query": -3,
    "query_segments": -1,
    "output": -3,
    remainder.NAME: -3,
    "d_output": -3,
    "lse": -2,
    "d_lse": -2,
    "split_lse": -3,
    "max_logit": -2,
}
_OF_KEYS = {"key": -3, "value": -3, "key_segments": -1}
_OF_ALL_BLOCKS = ("scale", "slopes", "examples", "head_ids")
_TRAVELLING_GRADIENTS = ("d_key", "d_value")
_CLOSED_OVER = "closed_over_"


def closed_over(arrays: Sequence[jax.Array]) -> Arrays:
    """The arrays that the rules read, named as operands of the passes. They don't travel."""
    return {f"{_CLOSED_OVER}{number}": array for number, array in enumerate(arrays)}


class _Device:
    """One device's place in the ring, and its operands in pieces."""

    def __init__(self, ring: Ring, rules: tuple[Hoisted, ...], x: Arrays, index: jax.Array) -> None:
        self.ring, self.rules, self.x, self.index = ring, rules, x, index
        self.closed_over = {name: a for name, a in x.items() if name.startswith(_CLOSED_OVER)}
        self.queries, self.own_keys = self._pieces(_OF_QUERIES), self._pieces(_OF_KEYS)

    def _pieces(self, axes: dict[str, int]) -> Pieces:
        parts = {
            name: jnp.split(self.x[name], self.ring.slots, axis)
            for name, axis in axes.items()
            if name in self.x
        }
        return [{name: parts[name][slot] for name in parts} for slot in range(self.ring.slots)]

    def _operands(self, block: Block, keys: Pieces, shift: Any, offset: jax.Array) -> Arrays:
        shared: Arrays = {name: self.x[name] for name in _OF_ALL_BLOCKS if name in self.x}
        shared["offset"] = checks.with_rank(offset, self.x["scale"].ndim)
        key_origin = self.ring.key_origin(block, self.index, shift)
        if self.rules:
            shared["key_origin"] = key_origin
        if (seed := Operands(self.x).seed) is not None:
            shared["seed"] = dropout.seed_of_block(seed, offset + key_origin, key_origin)
        return self.queries[block.query_slot] | keys[block.key_slot] | shared

    def with_rules(self, options: Options, operands: Arrays, moved: Arrays | None = None) -> Arrays:
        """A block's operands as the primitives take them. `moved` replaces closed-over arrays."""
        if not self.rules:
            return operands
        named = self.closed_over | (moved or {})
        arrays = [named[f"{_CLOSED_OVER}{number}"] for number in range(len(named))]
        x = operands | hoisted_values(Traced(self.rules, arrays), operands, options.reproducible)
        del x["key_origin"]
        return sharding.align(x, Attention(options, required=False).labelled(x))

    def diagonal(self) -> Iterator[Arrays]:
        """Each piece against its own keys. These blocks start the sums, and have the sinks."""
        sinks = present(sinks=Operands(self.x).sinks)
        for slot in range(self.ring.slots):
            block = Block(slot, slot)
            offset = self.ring.offset(block, self.index, 0)
            yield self._operands(block, self.own_keys, 0, offset) | sinks

    def blocks(
        self, keys: Pieces, shift: Any, among: range
    ) -> Iterator[tuple[Block, Arrays, jax.Array | None]]:
        """The other blocks at a shift, which may be traced: their operands, and when to run them.

        A block that no device sees at any of the shifts in `among` is left out, and one that all
        always see has no condition, unless segments may hide it.
        """
        for block, visible in self.ring.visibility(among).items():
            if visible.any() and not (among == HOME and block.query_slot == block.key_slot):
                offset = self.ring.offset(block, self.index, shift)
                x = self._operands(block, keys, shift, offset)
                conditions = [] if visible.all() else [self.ring.is_visible(offset)]
                if Operands(x).has_segments:
                    conditions.append(may_share_a_segment(x["query_segments"], x["key_segments"]))
                yield block, x, logits.all_of(conditions)


def _when(
    condition: jax.Array | None, run: Callable[..., Any], skip: Callable[..., Any], *operands: Any
) -> Any:
    return run(*operands) if condition is None else jax.lax.cond(condition, run, skip, *operands)


def _sweep[State](
    ring: Ring,
    shifts: range,
    keys: Pieces,
    state: State,
    visit: Callable[[State, Pieces, Any, range], State],
) -> State:
    """Visits `keys`, which are at the first shift, and those of each later one."""

    def step(carry: tuple[Pieces, State], shift: Any) -> tuple[tuple[Pieces, State], None]:
        keys, state = carry
        arriving = ring.send(keys, shifts.step)
        return (arriving, visit(state, keys, shift, shifts[:-1])), None

    if shifts[:-1]:
        (keys, state), _ = jax.lax.scan(step, (keys, state), np.array(shifts[:-1], np.int32))
    return visit(state, keys, shifts[-1], shifts[-1:])  # The last keys go no further.


def _joined(pieces: Sequence[Arrays], name: str, axis: int) -> jax.Array:
    return jnp.concatenate([piece[name] for piece in pieces], axis)


def _merged(first: Arrays, second: Arrays) -> Arrays:
    """The results over the keys of both."""
    row_maxes, log_sums = (
        jnp.stack([first[name], second[name]], -1) for name in ("row_max", "log_sum")
    )
    row_max = row_maxes.max(-1, keepdims=True)
    shares, log_sum = logits.normalise(
        log_sums + logits.less_row_max(row_maxes, row_max) * first["log_of_base"][..., None]
    )
    output = shares[..., :1] * first["output"] + shares[..., 1:] * second["output"]
    both = first | {"output": output, "row_max": row_max[..., 0], "log_sum": log_sum[..., 0]}
    if (max_logit := Operands(first).max_logit) is not None:
        both["max_logit"] = jnp.maximum(max_logit, second["max_logit"])
    return both


def _residuals(total: Arrays) -> Arrays:
    return {
        "lse": total["row_max"] * total["log_of_base"] + total["log_sum"],
        "split_lse": jnp.stack([total["row_max"], total["log_sum"]], -1),
    } | present(max_logit=total.get("max_logit"))


def forward(
    options: Options, ring: Ring, rules: tuple[Hoisted, ...], x: Arrays, index: jax.Array
) -> Arrays:
    """The forward results of this device's queries over all keys."""
    device = _Device(ring, rules, x, index)

    def attend(operands: Arrays) -> Arrays:
        return split.attend(options, device.with_rules(options, operands))

    def merge_in(total: Arrays, operands: Arrays) -> Arrays:
        return _merged(total, attend(operands))

    def visit(totals: Pieces, keys: Pieces, shift: Any, among: range) -> Pieces:
        totals = list(totals)
        for (slot, _), operands, condition in device.blocks(keys, shift, among):
            totals[slot] = _when(
                condition, merge_in, lambda total, _: total, totals[slot], operands
            )
        return totals

    sweeps = [(shifts, ring.send(device.own_keys, shifts.step)) for shifts in ring.sweeps()]
    totals = visit(list(map(attend, device.diagonal())), device.own_keys, 0, HOME)
    for shifts, keys in sweeps:
        totals = _sweep(ring, shifts, keys, totals, visit)
    residuals = list(map(_residuals, totals))
    output = _joined(totals, "output", -3)
    return remainder.beside(output.astype(x["query"].dtype), output) | {
        name: _joined(residuals, name, _OF_QUERIES[name]) for name in residuals[0]
    }


def _block_gradients(options: Options, device: _Device, operands: Arrays) -> Arrays:
    """Those of the rules' operands are pulled back at once, as each block has its own."""
    # As for a traced scale, a block's `d_query` is not rounded, and lacks that factor.
    options = dataclasses.replace(options, traced_scale=True, is_partial=True)
    required = options.requires_fused
    if not options.score_rule:
        kernel = split.SplitAttentionBackward(options, required)
        return kernel.bind(device.with_rules(options, operands))

    def differentiable(moved: Arrays) -> tuple[Arrays, Arrays]:
        x = device.with_rules(options, operands, moved)
        of_rules = {name: a for name, a in _floating(x).items() if name not in operands}
        return {name: a for name, a in of_rules.items() if operand(name).has_gradient}, x

    values, pull, x = jax.vjp(differentiable, _floating(device.closed_over), has_aux=True)
    grads = split.SplitAttentionBackward.of(options, required, x).bind(x)
    (pulled,) = pull(
        {
            name: broadcast.summed_to(grads.pop(f"d_{name}"), a.shape).astype(a.dtype)
            for name, a in values.items()
        }
    )
    return grads | {f"d_{name}": gradient for name, gradient in pulled.items()}


def _floating(x: Arrays) -> Arrays:
    return {name: a for name, a in x.items() if jnp.issubdtype(a.dtype, jnp.floating)}


def backward(
    options: Options, ring: Ring, rules: tuple[Hoisted, ...], x: Arrays, index: jax.Array
) -> Arrays:
    """The operands' gradients. `x` also has the results of `forward`, and their cotangents.

    The gradients of keys and values follow them a step behind, and are then sent home.
    """
    device, compute = _Device(ring, rules, x, index), checks.compute_dtype(x["query"].dtype)

    def widened(part: jax.Array) -> jax.Array:
        return part if part.dtype == jnp.float64 else part.astype(compute)

    def shares_of(operands: Arrays) -> tuple[Arrays, Arrays]:
        """The gradients that stay, and those that travel."""
        grads = _block_gradients(options, device, operands)
        return grads, {name: grads.pop(name) for name in _TRAVELLING_GRADIENTS}

    def added(total: Arrays, part: Arrays) -> Arrays:
        return total | {name: total[name] + widened(part[name]) for name in part}

    def run(staying: Arrays, operands: Arrays) -> tuple[Arrays, Arrays]:
        stays, travels = shares_of(operands)
        return added(staying, stays), travels

    def skip(staying: Arrays, operands: Arrays) -> tuple[Arrays, Arrays]:
        return staying, {name: jnp.zeros_like(operands[name[2:]]) for name in _TRAVELLING_GRADIENTS}

    def visit(
        state: tuple[Pieces, Pieces], keys: Pieces, shift: Any, among: range
    ) -> tuple[Pieces, Pieces]:
        staying, travelling = map(list, state)
        if among != HOME:
            travelling = ring.send(travelling, among.step)
        for (slot, key_slot), operands, condition in device.blocks(keys, shift, among):
            staying[slot], travels = _when(condition, run, skip, staying[slot], operands)
            # Added outside the condition, which would otherwise wait for the transfer.
            travelling[key_slot] = added(travelling[key_slot], travels)
        return staying, travelling

    sweeps = [(shifts, ring.send(device.own_keys, shifts.step)) for shifts in ring.sweeps()]
    first = jax.tree.map(widened, [*map(shares_of, device.diagonal())])
    staying, travelling = [stays for stays, _ in first], [travels for _, travels in first]
    staying, travelling = visit((staying, travelling), device.own_keys, 0, HOME)
    for shifts, keys in sweeps:
        staying, travelling = _sweep(ring, shifts, keys, (staying, travelling), visit)
        travelling = ring.send(travelling, -shifts[-1])

    d_query = _joined(staying, "d_query", -3)
    grads = {
        "query": d_query * x["scale"][..., None, None, None],
        "scale": (d_query * x["query"].astype(compute)).sum((-3, -2, -1)),
        "key": _joined(travelling, "d_key", -3),
        "value": _joined(travelling, "d_value", -3),
    }
    for name in ("slopes", "sinks", *device.closed_over):
        if f"d_{name}" in staying[0]:
            grads[name] = functools.reduce(jnp.add, (piece[f"d_{name}"] for piece in staying))
    return {
        name: broadcast.summed_to(gradient, x[name].shape).astype(x[name].dtype)
        for name, gradient in grads.items()
    }
