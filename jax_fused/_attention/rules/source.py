"""Puts a kernel together from its parts and a call's rules."""

from jax_fused._attention.rules import generate
from jax_fused._attention.rules.instance import Instance

SIZES = (
    "&jax_fused::kSizes<sizeof(jax_fused::Generated::Shared), sizeof(jax_fused::Generated::Job)>"
)

# For each family: its namespace, and its kernels' entry point unless they read pages.
_FAMILIES = {
    "hopper": ("hopper", "hopper::persistent"),
    "portable": ("portable", "run_block"),
    "decode": ("portable", "run_block"),
    "short": ("short_sequences", "short_sequences::main_kernel"),
}
# The main loops that take lists, with their headers.
_LOOPS = {
    "hopper": ("hopper/serving", "hopper::ServingLoop"),
    "portable": ("portable/forward", "portable::MainLoop"),
    "decode": ("portable/decode", "portable::DecodeLoop"),
}


def kernel_name(instance: Instance) -> str:
    is_plain = instance.is_paged or instance.has_lists or instance.family == "map"
    entry_point = "run_block" if is_plain else _FAMILIES[instance.family][1]
    return f"&jax_fused::{entry_point}<jax_fused::Generated>"


def source(instance: Instance) -> str:
    logits = "RuleLogits<Score>" if instance.score else f"BuiltinLogits<{_features(instance)}>"
    built_in = "BandMask" if instance.has_lists and not instance.has_map else "ArrayMask"
    mask = "RuleMask<Mask>" if instance.mask else built_in
    headers, kernel = (_kernel_over_lists if instance.has_lists else _kernel)(instance)
    return "\n".join(
        [
            *(f'#include "kernels/attention/{header}.cuh"' for header in (*headers, "policy/rule")),
            "namespace jax_fused {",
            generate.structs(instance),
            f"using Options = Policy<{logits}, {mask}, RuleOperands>;",
            f"using Generated = {kernel};",
            "}",
            "",
        ]
    )


def _sizes(instance: Instance) -> str:
    return f"HeadSizes<{instance.head_size:d}, {instance.value_size:d}>"


def _traits(instance: Instance, step: str) -> str:
    if instance.family == "short":
        return f"{instance.columns:d}"
    size = "" if instance.family == "hopper" else f", sizeof({generate.ELEMENTS[instance.dtype]})"
    return f"{_FAMILIES[instance.family][0]}::{step}Traits<{_sizes(instance)}{size}>"


def _kernel(instance: Instance) -> tuple[list[str], str]:
    """The headers that it needs, and its type."""
    if instance.family == "map":
        return ["policy/rule_map"], f"RuleMap<{instance.is_backward:d}, Options>"
    family, namespace = instance.family, _FAMILIES[instance.family][0]
    step = "Serving" if instance.is_paged else "Backward" if instance.is_backward else "Forward"
    step = "Tangent" if instance.is_tangent else "Decode" if family == "decode" else step
    step = "Quantized" if instance.is_quantized else step
    element = generate.ELEMENTS[instance.dtype]
    types = element if instance.is_backward or instance.is_tangent else f"ElementTypes<{element}>"
    is_wide = family == "hopper" and not instance.is_paged and instance.head_size > 256
    name, file = (f"Wide{step}", f"wide_{step.lower()}") if is_wide else (step, step.lower())
    file = "forward" if family == "portable" and instance.is_paged else file
    folder = "portable" if family == "decode" else family
    traits = _traits(instance, f"Box{step}" if instance.in_boxes else step)
    return [f"{folder}/{file}"], f"{namespace}::{name}<{types}, {traits}, Options>"


def _kernel_over_lists(instance: Instance) -> tuple[list[str], str]:
    family, element = instance.family, generate.ELEMENTS[instance.dtype]
    if instance.is_backward:
        flags = f"{family == 'hopper':d}, {instance.is_by_key:d}, KeyScores({instance.indexer:d})"
        parts = f"{element}, ListBackwardTraits<{_sizes(instance)}, sizeof({element}), {flags}>"
        kernel = f"ListBackward<{parts}, {family}::ListProducts<{parts}>, Options>"
        return ["backward/lists", f"{family}/list_products"], kernel
    header, loop = _LOOPS[family]
    work = f"ListWork<{instance.is_paged:d}, {instance.keeps_logits:d}>"
    work = f"hopper::WithKeyMaps<{work}>" if family == "hopper" else work
    traits = _traits(instance, "ListDecode" if family == "decode" else "Serving")
    rows = f"ListRows<ElementTypes<{element}>, {traits}, Options, {work}>"
    return [header, "work/list_items"], f"{loop}<{rows}>"


def _features(instance: Instance) -> str:
    """As the built kernels choose, for the options that a mask rule leaves to them."""
    if instance.is_paged:
        return f"Features::{'kInference' if instance.has_cap or instance.has_slopes else 'kNone'}"
    has = {"kCap": instance.has_cap, "kDropout": instance.has_dropout}
    has["kAny"] = instance.has_slopes or instance.has_large_cap or instance.bias_dtype is not None
    names = [name for name in has if has[name]] or ["kNone"]
    special = ["kCap", *["kDropout"] * (not instance.is_backward)]
    special *= instance.family == "hopper" and not (instance.is_tangent or instance.has_lists)
    return f"Features::{names[0] if not names[1:] and names[0] in ('kNone', *special) else 'kAny'}"
