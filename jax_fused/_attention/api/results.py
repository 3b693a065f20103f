"""What the attention functions return, and how a type checker can tell it from their keywords."""

# mypy: disable-error-code=overload-overlap

from collections.abc import Callable
from typing import Any, Literal, Protocol, cast, overload

import jax

from jax_fused._core import checks
from jax_fused._core.primitive import Arrays

type Pair = tuple[jax.Array, jax.Array]
type Triple = tuple[jax.Array, jax.Array, jax.Array]
type Quadruple = tuple[jax.Array, jax.Array, jax.Array, jax.Array]
type Results = jax.Array | Pair | Triple | Quadruple

type _Yes = Literal[True]
type _No = Literal[False]


def wanted(
    return_residual: Any, return_max_logit: Any, return_key_weights: Any = False
) -> tuple[str, ...]:
    """The names of the results, in the order in which they are returned."""
    return (
        ("output",)
        + ("lse",) * checks.flag("return_residual", return_residual)
        + ("max_logit",) * checks.flag("return_max_logit", return_max_logit)
        + ("key_weights",) * checks.flag("return_key_weights", return_key_weights)
    )


def returned(out: Arrays, names: tuple[str, ...]) -> Results:
    return cast(Results, tuple(out[name] for name in names)) if names[1:] else out["output"]


class AttentionFunction[**P](Protocol):
    """Python can't add a keyword to `P`, so only a call that names no flag is held to it."""

    __name__: str

    # The bare output comes first, as mypy takes the first form for `functools.partial`.
    @overload
    def __call__(
        self,
        *args: Any,
        return_residual: _No,
        return_max_logit: _No = ...,
        return_key_weights: _No = ...,
        **kwargs: Any,
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        *args: Any,
        return_max_logit: _No,
        return_residual: _No = ...,
        return_key_weights: _No = ...,
        **kwargs: Any,
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        *args: Any,
        return_key_weights: _No,
        return_residual: _No = ...,
        return_max_logit: _No = ...,
        **kwargs: Any,
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        *args: Any,
        return_residual: _Yes,
        return_max_logit: _Yes,
        return_key_weights: _Yes,
        **kwargs: Any,
    ) -> Quadruple: ...
    @overload
    def __call__(
        self,
        *args: Any,
        return_residual: _Yes,
        return_max_logit: _Yes,
        return_key_weights: _No = ...,
        **kwargs: Any,
    ) -> Triple: ...
    @overload
    def __call__(
        self,
        *args: Any,
        return_residual: _Yes,
        return_key_weights: _Yes,
        return_max_logit: _No = ...,
        **kwargs: Any,
    ) -> Triple: ...
    @overload
    def __call__(
        self,
        *args: Any,
        return_max_logit: _Yes,
        return_key_weights: _Yes,
        return_residual: _No = ...,
        **kwargs: Any,
    ) -> Triple: ...
    @overload
    def __call__(
        self,
        *args: Any,
        return_residual: _Yes,
        return_max_logit: _No = ...,
        return_key_weights: _No = ...,
        **kwargs: Any,
    ) -> Pair: ...
    @overload
    def __call__(
        self,
        *args: Any,
        return_max_logit: _Yes,
        return_residual: _No = ...,
        return_key_weights: _No = ...,
        **kwargs: Any,
    ) -> Pair: ...
    @overload
    def __call__(
        self,
        *args: Any,
        return_key_weights: _Yes,
        return_residual: _No = ...,
        return_max_logit: _No = ...,
        **kwargs: Any,
    ) -> Pair: ...
    @overload
    def __call__(self, *args: Any, return_residual: bool, **kwargs: Any) -> Results: ...
    @overload
    def __call__(self, *args: Any, return_max_logit: bool, **kwargs: Any) -> Results: ...
    @overload
    def __call__(self, *args: Any, return_key_weights: bool, **kwargs: Any) -> Results: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> jax.Array: ...


def typed_by_flags[**P](function: Callable[P, Results]) -> AttentionFunction[P]:
    """Changes nothing at run time."""
    return cast(AttentionFunction[P], function)
