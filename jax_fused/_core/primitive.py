"""The one way an op becomes a JAX primitive.

A subclass of `Kernel` is a primitive, and its instance holds the static options. Arrays go by
name; an optional one is left out. Each has the trailing axes that `axes` labels, after one shared
number of batch axes. An axis of size 1 is broadcast, which is all that `vmap` needs.
"""

import abc
import functools
import hashlib
import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding
from jax.typing import DTypeLike

from jax_fused._core import _compat, broadcast, extension, partitioner, sharding
from jax_fused._core import target as targets
from jax_fused._core.linear import linear_map
from jax_fused._core.sharding import Arrays, Axes
from jax_fused._core.target import Target

Shapes = dict[str, tuple[tuple[int, ...], DTypeLike]]


class Kernel(abc.ABC):
    """Subclass as a frozen dataclass: `class Foo(Kernel, name="foo")`."""

    primitive: ClassVar[Primitive]
    whole: ClassVar[str] = ""  # the labels of axes that can't be split between devices

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            cls.primitive = _define(f"jax_fused_{name}")

    @abc.abstractmethod
    def axes(self, name: str) -> str:
        """One letter for each trailing axis of the operand or result of this name."""

    @abc.abstractmethod
    def results(self, x: Arrays) -> Shapes:
        """Each result's trailing shape and dtype, from the operands' shapes and dtypes."""

    @abc.abstractmethod
    def plain(self, x: Arrays) -> Arrays:
        """The results in plain JAX: the lowering without CUDA, and the second derivatives."""

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        """The results, shaped as `out`, from handlers. Sees one device's shard, never empty.

        A kernel defines either this or its own `lower`.
        """
        raise NotImplementedError

    def without(self, unused: set[str]) -> "Kernel":
        """This kernel, less any of the `unused` results that it can spare itself."""
        return self

    def reads(self, name: str) -> bool:
        """False for an operand that only the kernel before `without` needed."""
        return True

    def summed_axes(self) -> dict[str, tuple[bool, ...]]:
        """For each result that is summed over batch axes, a flag for each of the last ones."""
        return {}

    def jvp(self, x: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """The results and their tangents. Both sets of tangents leave out what is known to be 0."""
        shapes = self.shapes(x)
        _, d_out = jax.jvp(
            lambda moved: _in_order(self.plain(x | moved), shapes),
            ({name: x[name] for name in tangents},),
            (tangents,),
        )
        return self.bind(x), dict(zip(shapes, d_out, strict=True))

    def argument(self, name: str) -> str | None:
        """What the user calls an operand, for warnings. None for one that isn't the user's."""
        return None

    def divided(self, name: str) -> str:
        """The labels whose entries in this operand can't be shared between devices."""
        return ""

    def granules(self, x: Arrays) -> dict[str, int]:
        """The labels in `whole` that an automatic mesh may split after all, with the number that a
        shard's size must be a multiple of. `on_shard` then makes up for the split."""
        return {}

    def on_shard(self, x: Arrays, parts: Mapping[Hashable, jax.Array]) -> Arrays:
        """One device's operands, given the number of its part of each label that is split."""
        return x

    def for_shard(self, parts: Mapping[Hashable, jax.Array]) -> "Kernel":
        """This kernel, less what it knew of operands that `on_shard` changes."""
        return self

    def check_target(self, x: Arrays, target: Target) -> None:  # noqa: B027
        """Raises if the call must not run on `target`, however it is divided between devices."""

    def lower(self, x: Arrays, target: Target) -> Arrays:
        """The results for one device's shard."""
        out = self.shapes(x)
        if target.is_gpu and target.why_no_kernels:
            extension.warn_of_plain_jax(target.why_no_kernels)
        elif (
            target.is_gpu and all(a.size for a in x.values()) and all(a.size for a in out.values())
        ):
            return self.cuda(x, out)
        return self.plain(x)

    def labelled(self, arrays: dict[str, Any], splittable: Sequence[str] = ()) -> dict[str, Axes]:
        whole = "".join(label for label in self.whole if label not in splittable)
        return {
            name: sharding.label_axes(
                array.shape, self.axes(name), whole, self.argument(name), self.divided(name)
            )
            for name, array in arrays.items()
        }

    def batch(self, x: Arrays) -> tuple[int, ...]:
        own = (array.shape[: array.ndim - len(self.axes(name))] for name, array in x.items())
        return tuple(jnp.broadcast_shapes(*own))

    def trailing(self, name: str, array: Any) -> tuple[int, ...]:
        return tuple(array.shape[array.ndim - len(self.axes(name)) :])

    def broadcast_axes(self, name: str, array: Any) -> tuple[bool, ...]:
        """Which of an operand's batch axes have size 1."""
        return tuple(size == 1 for size in array.shape[: array.ndim - len(self.axes(name))])

    def shapes(self, x: Arrays) -> dict[str, jax.ShapeDtypeStruct]:
        batch, summed, shapes = self.batch(x), self.summed_axes(), {}
        for name, (shape, dtype) in self.results(x).items():
            flags = summed.get(name, ())
            own = (1 if is_summed else batch[i] for i, is_summed in enumerate(flags, -len(flags)))
            shapes[name] = jax.ShapeDtypeStruct(
                (*batch[: len(batch) - len(flags)], *own, *shape), dtype
            )
        return shapes

    def aligned(self, x: Arrays) -> Arrays:
        return sharding.align(x, self.labelled(x))

    def bind(self, x: Arrays) -> Arrays:
        targets.ask_for_devices_if_mixed(self.primitive)
        results = self.primitive.bind(*x.values(), kernel=self, names=tuple(x))
        return dict(zip(self.results(x), results, strict=True))


class Op(Kernel):
    """A kernel with a gradient. Call it on its operands, the main one first."""

    def forward(self, x: Arrays) -> tuple[Arrays, Arrays]:
        """The results, and what `backward` needs."""
        return self.bind(x), {}

    @abc.abstractmethod
    def backward(self, saved: Arrays, d_out: Arrays, types: dict[str, Any]) -> Arrays:
        """The operands' gradients. Those that nobody asked for are removed as dead code.

        `types` has each operand's shape and dtype, and `d_out` leaves out cotangents that are known
        to be zero. A gradient may come back in a wider type, not yet summed over broadcast axes.
        """

    def push(self, saved: Arrays, tangents: Arrays) -> Arrays:
        """The results' tangents, for `in_both_modes`. `backward` is its transpose."""
        raise NotImplementedError

    def __call__(self, x: Arrays) -> Arrays:
        return _apply(self, tuple(x), *x.values())

    def in_both_modes(self, x: Arrays) -> Arrays:
        """The same results and gradients, but with no `custom_vjp` to forbid `jvp`."""
        return _apply_in_both_modes(self, tuple(x), *x.values())


def fitted(grads: Arrays, types: Mapping[str, Any]) -> Arrays:
    """The gradients of the floating operands, each in its operand's shape and type."""
    return {
        name: broadcast.summed_to(grads[name], like.shape).astype(like.dtype)
        for name, like in types.items()
        if name in grads and jnp.issubdtype(like.dtype, jnp.inexact)
    }


def nonzero(arrays: Mapping[str, Any]) -> Arrays:
    """The tangents or cotangents that aren't known to be zero."""
    return {
        name: array
        for name, array in arrays.items()
        if not isinstance(array, SymbolicZero | ad.Zero) and array.dtype != jax.float0
    }


def with_zeros(tangents: Arrays, out: Arrays) -> dict[str, Any]:
    """A tangent for each result, as a `custom_jvp` rule with symbolic zeros returns them."""
    return {
        name: tangents[name] if name in tangents else zero_from_primal(array, symbolic_zeros=True)
        for name, array in out.items()
    }


def present(**arrays: Any) -> Arrays:
    """The operands that were given."""
    return {name: array for name, array in arrays.items() if array is not None}


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _apply(op: Op, names: tuple[str, ...], *arrays: jax.Array) -> Arrays:
    x = op.aligned(dict(zip(names, arrays, strict=True)))
    types = {name: jax.typeof(array) for name, array in x.items()}

    # What is saved must not depend on `perturbed`: JAX caches this function for each set of
    # differentiated operands, but remembers only the latest structure of its residuals.
    def forward(*primals: Any) -> tuple[Arrays, Arrays]:
        return op.forward({name: primal.value for name, primal in zip(names, primals, strict=True)})

    def backward(saved: Arrays, cotangents: Arrays) -> tuple[Any, ...]:
        d_out = nonzero(cotangents)
        grads = fitted(op.backward(saved, d_out, types), types) if d_out else {}
        return tuple(map(grads.get, names))

    differentiable = jax.custom_vjp(lambda *arrays: op.bind(dict(zip(names, arrays, strict=True))))
    differentiable.defvjp(forward, backward, symbolic_zeros=True)
    return differentiable(*x.values())


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _apply_in_both_modes(op: Op, names: tuple[str, ...], *arrays: jax.Array) -> Arrays:
    x = op.aligned(dict(zip(names, arrays, strict=True)))
    types = {name: jax.typeof(array) for name, array in x.items()}

    def pull(saved: Arrays, d_out: Arrays) -> Arrays:
        return fitted(op.backward(saved, d_out, types), types)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Arrays, dict[str, Any]]:
        out, saved = op.forward(dict(zip(names, primals, strict=True)))
        moving = nonzero(dict(zip(names, tangents, strict=True)))
        return out, with_zeros(linear_map(op.push, pull, saved, moving, out) if moving else {}, out)

    differentiable = jax.custom_jvp(lambda *arrays: op.bind(dict(zip(names, arrays, strict=True))))
    differentiable.defjvp(jvp, symbolic_zeros=True)
    return differentiable(*x.values())


def _abstract_eval(*avals: Any, kernel: Kernel, names: tuple[str, ...]) -> list[Any]:
    x = dict(zip(names, avals, strict=True))
    out = kernel.shapes(x)
    split = sharding.explicit_split(list(kernel.labelled(x).values()), avals)
    return [
        jax.core.ShapedArray(
            axes.shape,
            out[name].dtype,
            sharding=NamedSharding(sharding.mesh_of(avals), axes.spec(split)),
            manual_axis_type=ManualAxisType(varying=sharding.varying_axes(avals)),
        )
        for name, axes in kernel.labelled(out).items()
    ]


def _batch(arrays: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    leading = [
        jnp.expand_dims(array, 0) if dim is None else jnp.moveaxis(array, dim, 0)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    results = params["kernel"].primitive.bind(*leading, **params)
    return results, [0] * len(results)


def _in_order(results: Arrays, shapes: dict[str, jax.ShapeDtypeStruct]) -> list[jax.Array]:
    return [
        results[name]
        if results[name].shape == like.shape
        else jnp.broadcast_to(results[name], like.shape)
        for name, like in shapes.items()
    ]


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, kernel: Kernel, names: tuple[str, ...]
) -> tuple[Any, Any]:
    x = dict(zip(names, primals, strict=True))
    moving = nonzero(dict(zip(names, tangents, strict=True)))
    out, d_out = kernel.jvp(x, moving) if moving else (kernel.bind(x), {})
    wanted = list(kernel.results(x))
    return [out[name] for name in wanted], [
        d_out[name] if name in d_out else ad.Zero(jax.typeof(out[name]).to_tangent_aval())
        for name in wanted
    ]


def _remove_dead_results(used: Sequence[bool], eqn: Any) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(eqn.invars), None
    kernel = eqn.params["kernel"]
    x = {name: var.aval for name, var in zip(eqn.params["names"], eqn.invars, strict=True)}
    made = dict(zip(kernel.results(x), eqn.outvars, strict=True))
    lean = kernel.without({name for name, live in zip(made, used, strict=True) if not live})
    read = {name: aval for name, aval in x.items() if lean.reads(name)}
    if len(read) < len(x) and lean.batch(read) != lean.batch(x):
        return [True] * len(x), eqn  # The others alone gave the results an axis of `vmap`.
    return [name in read for name in x], eqn.replace(
        primitive=lean.primitive,
        invars=[var for name, var in zip(x, eqn.invars, strict=True) if name in read],
        outvars=[made[name] for name in lean.results(read)],
        params={"kernel": lean, "names": tuple(read)},
    )


def _free_devices(context: mlir.ModuleContext) -> tuple[AbstractMesh, tuple[str, ...]]:
    """A mesh of the program's devices, and those of its axes that no `shard_map` has taken."""
    where = context.axis_context
    if isinstance(where, mlir.ShardingContext):
        return AbstractMesh((where.num_devices,), ("device",)), ("device",)
    mesh = AbstractMesh(where.mesh.axis_sizes, where.mesh.axis_names)
    return mesh, tuple(name for name in mesh.axis_names if name not in where.manual_axes)


@functools.cache
def _source_digest() -> str:
    """Tells this package's code from another release's, which may lower a call differently."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _lower(
    ctx: mlir.LoweringRuleContext, *values: Any, kernel: Kernel, names: tuple[str, ...], cuda: bool
) -> Any:
    target = targets.of_lowering(ctx, cuda)

    def on_shard(parts: Mapping[Hashable, jax.Array], *arrays: jax.Array) -> list[jax.Array]:
        x = kernel.on_shard(dict(zip(names, arrays, strict=True)), parts)
        return _in_order(kernel.for_shard(parts).lower(x, target), kernel.shapes(x))

    # Varying axes are only types, and were checked when the call was traced.
    avals = [aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in]
    x: dict[str, Any] = dict(zip(names, avals, strict=True))
    kernel.check_target(x, target)
    mesh, free_axes = _free_devices(ctx.module_context)
    typed_mesh = sharding.mesh_of(avals)
    is_explicit = bool(typed_mesh.explicit_axes) and not any(
        typed_mesh.shape[name] > 1 for name in typed_mesh.auto_axes
    )
    compiler_splits = not is_explicit and math.prod(mesh.shape[name] for name in free_axes) > 1
    granules = kernel.granules(x) if compiler_splits else {}
    operands, results = (
        list(kernel.labelled(arrays, list(granules)).values()) for arrays in (x, kernel.shapes(x))
    )
    if compiler_splits:
        module = ctx.module_context
        call = partitioner.Call(
            on_shard,
            operands,
            results,
            granules,
            mesh,
            free_axes,
            ("cuda",) if cuda else ctx.platforms or module.platforms,
            module.backend,
            jax.enable_x64.value,
        )
        return partitioner.lower(ctx, values, call, repr((kernel, names, target, _source_digest())))
    run: sharding.Local = functools.partial(on_shard, {})
    if any(any(aval.sharding.spec) for aval in avals):
        run = sharding.on_explicit_mesh(run, operands, results, avals)
    return mlir.lower_fun(run, multiple_results=True)(ctx.replace(avals_in=avals), *values)


def _define(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    _compat.define_dead_result_rule(primitive, _remove_dead_results)
    mlir.register_lowering(primitive, functools.partial(_lower, cuda=False))
    mlir.register_lowering(primitive, functools.partial(_lower, cuda=True), platform="cuda")
    return primitive
