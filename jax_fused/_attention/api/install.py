"""`install`: our attention in the place of `jax.nn`'s."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax

from jax_fused._attention.api.dense import dot_product_attention

# Those that are in force. The first has replaced the function that is to come back.
_INSTALLATIONS: list["Installation"] = []


class Installation:
    """What `install` returns. It is a context manager."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    def uninstall(self) -> None:
        """Puts `jax.nn`'s own function back, unless another installation is still in force."""
        if self not in _INSTALLATIONS:
            return
        _INSTALLATIONS.remove(self)
        if not _INSTALLATIONS:
            _replace(self._original)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()


def _replace(function: Callable[..., Any]) -> None:
    jax.nn.dot_product_attention = function
    jax.clear_caches()  # A jitted function would otherwise keep the trace that it has.


def _in_place_of(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def attend(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        # A module that imported this function by name still holds it after `uninstall`.
        if given.get("implementation") == "xla" or not _INSTALLATIONS:
            return original(*args, **kwargs)
        results = dot_product_attention(**given)
        if not given.get("return_residual"):
            return results
        output, residual = results
        return output, jax.lax.stop_gradient(residual).astype(output.dtype)

    return attend


def install() -> Installation:
    """Puts `dot_product_attention` in the place of `jax.nn.dot_product_attention`.

    Models that call that, such as NNX's and Keras's, are then fused without an edit. The function
    keeps the signature of `jax.nn`'s, and its residual: in the inputs' type, with no gradient. A
    call with `implementation="xla"` still goes to JAX's own. JAX's caches are cleared, so that
    functions which were traced already are traced again.

    It can't reach a module that has run `from jax.nn import dot_product_attention` already.
    `explain` shows which calls it has reached.

    Returns:
      An object whose `uninstall()` undoes this, as does leaving a `with` block on it.
    """
    if _INSTALLATIONS:
        original = _INSTALLATIONS[0]._original
    else:
        original = jax.nn.dot_product_attention
        _replace(_in_place_of(original))
    _INSTALLATIONS.append(Installation(original))
    return _INSTALLATIONS[-1]
