"""`explain`: the plan of each attention call of a function."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jax_fused._attention.backends.base import Launch
from jax_fused._attention.backends.cudnn import Cudnn
from jax_fused._attention.marker import MARKER
from jax_fused._attention.plan import Plan
from jax_fused._attention.primitives import AttentionPass
from jax_fused._core import _compat, target

_TESTED_CARD = (9, 0)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One attention call."""

    backend: str
    refusals: dict[str, str]  # why each preferred back end was passed over, by name
    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    is_backward: bool = False
    caveat: str | None = None  # what to know before relying on the back end
    launch: Launch | None = None


class Explanation(tuple[Entry, ...]):
    """The entries, in the order of the calls. It prints as a table."""

    _jaxpr: Any

    def on(self, card: str) -> "Explanation":
        """The same calls on a card such as "A100", "L4" or "H100", which need not be here."""
        return _explanation(self._jaxpr, target.of_card(card))

    def __repr__(self) -> str:
        rows = [["call", "query", "key", "back end", "plan", "passed over"]]
        for number, entry in enumerate(self, 1):
            by_reason: dict[str, list[str]] = {}
            for name, reason in entry.refusals.items():
                by_reason.setdefault(reason, []).append(name)
            notes = [f"{', '.join(names)}: {reason}" for reason, names in by_reason.items()]
            call = f"{number}{' (backward)' * entry.is_backward}"
            about = call, str(list(entry.query_shape)), str(list(entry.key_shape)), entry.backend
            cells = *([own] for own in about), _described(entry.launch), notes
            rows += map(list, itertools.zip_longest(*cells, fillvalue=""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *dict.fromkeys(entry.caveat for entry in self if entry.caveat)])


def _described(launch: Launch | None) -> list[str]:
    if launch is None:
        return []
    return [
        f"tiles of {launch.tile.queries} x {launch.tile.keys}",
        *[f"{launch.splits} splits of the keys"] * (launch.splits > 1),
        *[f"{launch.chunks.parts} chunks"] * (launch.chunks.parts > 1),
        *[f"workspace of {launch.workspace_bytes:,} bytes"] * (launch.workspace_bytes > 0),
    ]


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says which back end each attention call in `function` will take on JAX's default devices.

    It traces the function and runs nothing. A backward pass has an entry only if it leaves the
    fused kernels where its forward pass didn't, or if just one of the two takes cuDNN. Outside
    `shard_map` the choice is made for the whole arrays; a mesh makes it again for each device's
    shard.

    Args:
      function: what you would pass to `jax.jit`.
      *args: its arguments. A `jax.ShapeDtypeStruct` will do for an array. What isn't an array is
        passed as it is.
      **kwargs: likewise.

    Returns:
      A tuple that prints as a table, with an entry for each call. Its `on("A100")` gives the same
      for a named card. An entry's `backend` is "cudnn", "short", "light", "decode", "hopper",
      "portable", "composed", "blockwise", "pagewise", "listwise", "hopper_serving",
      "portable_serving", "decode_lists", "hopper_lists", "portable_lists" or "lists_as_mask", and
      `refusals` has each preferred back end's reason by name. For our
      kernels, `launch` has the `tile`, `splits`, `chunks` and `workspace_bytes`. `query_shape`,
      `key_shape` and `is_backward` say which call it is. `caveat` is None, or says that this
      project has never run that back end on such a card, or that cuDNN keeps its own accuracy.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}")
    leaves, tree = jax.tree.flatten((args, kwargs))
    kinds = jax.Array, np.ndarray, jax.ShapeDtypeStruct
    arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(traced: dict[int, Any]) -> Any:
        own, keywords = jax.tree.unflatten(
            tree, [traced.get(place, leaf) for place, leaf in enumerate(leaves)]
        )
        return function(*own, **keywords)

    jaxpr = _compat.without_dead_code(jax.make_jaxpr(call)(arrays))
    return _explanation(jaxpr, target.of_default_devices())


def _explanation(jaxpr: Any, where: target.Target) -> Explanation:
    explanation = Explanation(_entries(jaxpr, where))
    explanation._jaxpr = jaxpr
    return explanation


def _entries(jaxpr: Any, where: target.Target) -> Iterator[Entry]:
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive is MARKER:
            yield Entry(params["choice"].name, dict(params["choice"].refusals), *params["shapes"])
        elif isinstance(kernel := params.get("kernel"), AttentionPass) and kernel.is_a_call:
            x = {name: var.aval for name, var in zip(params["names"], equation.invars, strict=True)}
            problem = kernel.problem(x)
            choice = kernel.plan(problem, where)
            if not problem.is_backward or _parts_ways(
                kernel.plan(problem.forward_pass(), where), choice
            ):
                about = (
                    problem.x["query"].shape,
                    problem.x["key"].shape,
                    problem.is_backward,
                    _caveat(choice, where),
                )
                yield Entry(choice.name, dict(choice.refusals), *about, choice.launch)
        for inner in jaxprs_in_params(params):
            yield from _entries(inner, where)


def _parts_ways(forward: Plan, backward: Plan) -> bool:
    leaves_fused = backward.backend.is_fused < forward.backend.is_fused
    return leaves_fused or (forward.name == Cudnn.name) != (backward.name == Cudnn.name)


def _caveat(choice: Plan, where: target.Target) -> str | None:
    notes = []
    if choice.backend.is_fused and where.capability != _TESTED_CARD:
        card = "".join(map(str, where.capability))
        notes.append(
            f"The {choice.name} back end has been tested on Hopper only, never on sm_{card}: "
            "`python -m jax_fused` checks it on this card."
        )
    if choice.name == Cudnn.name:
        notes.append(
            "cuDNN keeps its own accuracy, and its own ways with NaN and huge logits: "
            "implementation='cuda' has this package's."
        )
    return " ".join(notes) or None
