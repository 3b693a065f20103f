"""The names of JAX's that are private, or differ between releases. cudnn.py has those of cuDNN."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src import xla_bridge as _xla_bridge
from jax._src.custom_partitioning_sharding_rule import sdy_sharding_rule_to_mlir
from jax._src.interpreters import mlir as _mlir
from jax._src.interpreters.partial_eval import DynamicJaxprTrace as _DynamicJaxprTrace
from jax._src.lib import xla_client as _xla_client
from jax.extend import core, linear_util, source_info_util
from jax.extend.core import Primitive
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh

_NO_NAMES = core.DebugInfo("rule", "rule", None, None)

HloSharding = _xla_client.HloSharding
OpSharding = _xla_client.OpSharding
backends_have_started = _xla_bridge.backends_are_initialized


def is_eager() -> bool:
    """Whether no transformation is tracing."""
    return _core.trace_state_clean()


def is_staging() -> bool:
    """Whether operations go into a program, as under `jit` but not under `grad` alone."""
    return any(
        isinstance(trace, _DynamicJaxprTrace)
        for trace in _core.unsafe_get_trace_stack(_core.trace_ctx.trace)
    )


def require_devices(primitive: Primitive) -> None:
    """Has JAX tell this primitive's lowering which devices the program runs on.

    JAX then refuses programs with an `AbstractMesh` or with two meshes, so this is a last resort.
    """
    _dispatch.prim_requires_devices_during_lowering.add(primitive)


def define_dead_result_rule(
    primitive: Primitive, rule: Callable[[Sequence[bool], Any], Any]
) -> None:
    """`rule` takes which results are used, and the equation."""
    # JAX 0.12 passes the live inputs between the two.
    partial_eval.dce_rules[primitive] = lambda used, *context: rule(used, context[-1])


def without_dead_code(closed: Any) -> Any:
    """The jaxpr that `jax.jit` would lower, given one from `jax.make_jaxpr`."""
    return partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)[0]


def call_without_dead_code(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a lowering rule, as JAX removes no dead code once it is lowering."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = jax.core.eval_jaxpr(
        without_dead_code(traced), traced.consts, *jax.tree.leaves(arguments)
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def source_line(equation: Any) -> str:
    """The user's file, line and function."""
    return source_info_util.summarize(equation.source_info)


def operation_name(equation: Any) -> str:
    """JAX 0.12's high-level operations share one primitive, whose name says nothing."""
    if "_prim" in equation.params:
        return type(equation.params["_prim"]).__name__.lower()
    return str(equation.primitive.name)


def holds_a_function(param: Any) -> bool:
    """Whether an equation's parameter is a callback, or a rule for its derivative."""
    return isinstance(param, linear_util.WrappedFun) or (
        callable(param) and not isinstance(param, type)
    )


def is_take_with_defaults(equation: Any) -> bool:
    """Whether this is `jnp.take` with neither a `mode` nor a `fill_value`.

    A `fill_value` that equals the default leaves the same equations. But `jit` keeps one jaxpr for
    each set of static arguments, so tracing the plain call again finds the very same object.
    """
    if equation.params.get("name") != "_take" or len(equation.invars) != 2:
        return False
    array, index = (atom.aval for atom in equation.invars)

    def inner_jaxpr(axis: int | None) -> Any:
        with reading_sharded_arrays():
            traced = jax.make_jaxpr(lambda x, at: jax.numpy.take(x, at, axis))(array, index)
        return traced.eqns[-1].params.get("jaxpr")

    axes = [*range(-array.ndim, array.ndim), None]
    return any(inner_jaxpr(axis) is equation.params["jaxpr"] for axis in axes)


def bind_again(equation: Any, arguments: Sequence[Any]) -> list[Any]:
    """The results of a jaxpr's equation for other arguments."""
    # A constant has no place among a jaxpr's inputs, so each argument gets a variable.
    variables = [core.Var(atom.aval) for atom in equation.invars]
    jaxpr = core.Jaxpr(
        [], variables, equation.outvars, [equation.replace(invars=variables)], debug_info=_NO_NAMES
    )
    return list(jax.core.eval_jaxpr(jaxpr, [], *arguments))


class _GatheringTrace(jax.core.Trace):
    """Passes all on to the trace below it, but first gathers an array that is being indexed."""

    def __init__(self, below: Any) -> None:
        super().__init__()
        self.below = below
        self.requires_low = below.requires_low

    def process_primitive(self, primitive: Primitive, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(self.below):
            if primitive.name in ("dynamic_slice", "gather", "slice") and any(
                jax.typeof(args[0]).sharding.spec
            ):
                args = (jax.sharding.reshard(args[0], jax.P()), *args[1:])
            return self.below.process_primitive(primitive, args, params)

    def __getattribute__(self, name: str) -> Any:
        is_passed_on = name != "process_primitive" and name.startswith(
            ("process_", "stage_", "cur_")
        )
        return (
            getattr(object.__getattribute__(self, "below"), name)
            if is_passed_on
            else object.__getattribute__(self, name)
        )


@contextlib.contextmanager
def reading_sharded_arrays() -> Iterator[None]:
    """Lets a function that is only being traced index arrays that an explicit mesh splits."""
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        yield
        return
    with core.take_current_trace() as below, core.set_current_trace(_GatheringTrace(below)):
        yield


def register_partitioner(target: str, partition: Callable[..., Any]) -> None:
    """Has XLA call `partition` on each custom call of this name, once it knows the shardings."""
    register = functools.partial(
        _xla_client.register_custom_call_partitioner,
        name=target,
        prop_user_sharding=lambda sharding, shape, key: sharding,
        partition=partition,
        infer_sharding_from_operands=lambda shapes, shardings, result, key: None,
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    _xla_bridge.register_plugin_callbacks(register)


def call_to_partition(
    ctx: mlir.LoweringRuleContext, values: Sequence[Any], target: str, key: str, rule: Any
) -> Sequence[Any]:
    """Emits a custom call for `register_partitioner`. `rule` is an `SdyShardingRule`."""
    types: list[Any] = [
        mlir.ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
        for aval in ctx.avals_out
    ]
    propagation = sdy_sharding_rule_to_mlir(rule, [value.type for value in values], types)
    call = _mlir.custom_call(
        target,
        result_types=types,
        operands=values,
        backend_config=key,
        extra_attributes={"sdy.sharding_rule": propagation},
    )
    return [
        lower_with_sharding_in_types(ctx, result, aval)
        for result, aval in zip(call.results, ctx.avals_out, strict=True)
    ]


def program_of_one_device(
    function: Callable[..., Any],
    arguments: Sequence[jax.ShapeDtypeStruct],
    mesh: AbstractMesh,
    platforms: Sequence[str],
    backend: Any,
) -> bytes:
    """`function` lowered for a partitioner. Its collectives may name the axes of `mesh`."""
    axes = list(mesh.shape.items())
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        jaxpr = jax.make_jaxpr(function, axis_env=axes)(*arguments)
        with _core.extend_axis_env_nd(axes):
            # JAX 0.12 traces some functions, `searchsorted` among them, to high-level primitives
            # that have no lowering until they are expanded.
            if jaxpr.is_high:
                jaxpr = partial_eval.lower_jaxpr2(jaxpr)
            module = _mlir.build_mlir_module_helper(
                jaxpr,
                name="jax_fused_shard",
                platforms=platforms,
                backend=backend,
                axis_context=mlir.SPMDAxisContext(mesh, frozenset(mesh.axis_names)),  # type: ignore[arg-type]
            )
    return mlir.module_to_bytecode(module)
