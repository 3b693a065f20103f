"""Writes the source of a kernel for a call's rules.

Each rule becomes a struct for ffi/kernels/attention/policy/rule.cuh. Both kinds have:

  kIsPacked         whether the sequences lie end to end
  kGroupsInARun     how many groups of 8 columns may have their loads in flight together
  diagonal_origin   where a diagonal's vector has distance 0
  for_each_vector   the vectors, so that they can be fetched early

A mask has `is_visible` for an entry and `visibility` for a tile. A score has `logit`, in base 2,
`slope`, its derivative by the score, and `pull`, which takes the logit's gradient to those of the
score, the bias and the operands.
"""

import math
from collections.abc import Iterable

from jax_fused._attention.rules import derivative, relax
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.hoist import Rule
from jax_fused._attention.rules.instance import Instance
from jax_fused._attention.rules.statements import TYPES, Intervals, Values, type_of

SIZES = (
    "&jax_fused::kSizes<sizeof(jax_fused::Generated::Shared), sizeof(jax_fused::Generated::Job)>"
)

_ELEMENTS = {"float16": "f16", "bfloat16": "bf16", "float32": "float"}
# For each family: its namespace, and its kernels' entry point unless they read pages.
_FAMILIES = {
    "hopper": ("hopper", "hopper::persistent"),
    "portable": ("portable", "run_block"),
    "decode": ("portable", "run_block"),
    "short": ("short_sequences", "short_sequences::main_kernel"),
}
_BIAS = e.input_node("bias", e.FLOAT32)
_VECTORS = ("query", "key", "diagonal")
_LOGIT_PARAMETERS = "const Entry& at, float product, float scale, float bias"
# Dividing a tile's loads into runs saves registers, but each run then waits for its own. That pays
# only for a rule with more loads in a group than this.
_MOST_LOADS_UNDIVIDED = 6
_LOADS_IN_A_RUN = 48
# A kernel repeats its rule for each entry of a fragment, and compiling takes minutes by this size.
_MOST_OPERATIONS = 5000


def why_uncompilable(rule: Rule) -> str | None:
    nodes = list(e.walk(rule.root))
    if len(nodes) > _MOST_OPERATIONS:
        return (
            f"{rule.role}_mod has {len(nodes)} operations for each score, and a compiled rule has "
            f"at most {_MOST_OPERATIONS}"
        )
    for node in nodes:
        if node.dtype.name not in TYPES:
            return rule.why_uncompilable or f"{rule.role}_mod can't be compiled with {node.dtype}"
    return rule.why_uncompilable


def kernel_name(instance: Instance) -> str:
    entry_point = "run_block" if instance.is_paged else _FAMILIES[instance.family][1]
    return f"&jax_fused::{entry_point}<jax_fused::Generated>"


def source(instance: Instance) -> str:
    family, namespace = instance.family, _FAMILIES[instance.family][0]
    step = "Serving" if instance.is_paged else "Backward" if instance.is_backward else "Forward"
    step = "Tangent" if instance.is_tangent else "Decode" if family == "decode" else step
    element = _ELEMENTS[instance.dtype]
    types = element if instance.is_backward or instance.is_tangent else f"ElementTypes<{element}>"
    sizes = f"HeadSizes<{instance.head_size:d}, {instance.value_size:d}>"
    traits = sizes if family == "hopper" else f"{sizes}, sizeof({element})"
    traits = (
        f"{instance.columns:d}" if family == "short" else f"{namespace}::{step}Traits<{traits}>"
    )
    is_wide = family == "hopper" and not instance.is_paged and instance.head_size > 256
    name, file = (f"Wide{step}", f"wide_{step.lower()}") if is_wide else (step, step.lower())
    file = "forward" if family == "portable" and instance.is_paged else file
    kernel = f"{namespace}::{name}<{types}, {traits}"
    logits = "RuleLogits<Score>" if instance.score else f"BuiltinLogits<{_features(instance)}>"
    mask = "RuleMask<Mask>" if instance.mask else "ArrayMask"
    folder = "portable" if family == "decode" else family
    headers = [f"{folder}/{file}.cuh", "policy/rule.cuh"]
    return "\n".join(
        [
            *(f'#include "kernels/attention/{header}"' for header in headers),
            "namespace jax_fused {",
            structs(instance),
            f"using Generated = {kernel},",
            f"    Policy<{logits}, {mask}, RuleOperands>>;",
            "}",
            "",
        ]
    )


def structs(instance: Instance) -> str:
    lines = ["namespace interval = rule::interval;", "using interval::Interval;"]
    if mask := instance.mask:
        lines += _block("struct Mask", [*_shared(instance, mask), *_mask(instance, mask)], "};")
    if score := instance.score:
        lines += _block("struct Score", [*_shared(instance, score), *_score(instance, score)], "};")
    return "\n".join(lines)


def _features(instance: Instance) -> str:
    """As the built kernels choose, for the options that a mask rule leaves to them."""
    if instance.is_paged:
        return f"Features::{'kInference' if instance.has_cap or instance.has_slopes else 'kNone'}"
    has = {"kCap": instance.has_cap, "kDropout": instance.has_dropout}
    has["kAny"] = instance.has_slopes or instance.has_large_cap or instance.bias_dtype is not None
    names = [name for name in has if has[name]] or ["kNone"]
    special = ["kCap", *["kDropout"] * (not instance.is_backward)]
    special *= instance.family == "hopper" and not instance.is_tangent
    return f"Features::{names[0] if not names[1:] and names[0] in ('kNone', *special) else 'kAny'}"


def _block(head: str, body: Iterable[str], end: str = "}") -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in body), end]


def _function(templates: str, signature: str, body: Iterable[str]) -> list[str]:
    listed = ", ".join(f"typename {name}" for name in templates.split())
    head = [f"template <{listed}>"] if listed else []
    return [*head, *_block(f"static JF_HOST_DEVICE {signature}", body)]


def _flag(name: str, value: bool) -> str:
    return f"static constexpr bool {name} = {'true' if value else 'false'};"


def _gathers(rule: Rule) -> int:
    """How many loads each entry has to itself."""
    return sum(node.op == "read" or node == _BIAS for node in e.walk(rule.root))


def _groups_in_a_run(instance: Instance, rule: Rule) -> int:
    along_columns = ("query" if instance.is_backward else "key", "diagonal")
    loads = 2 * sum(node.param[0] in along_columns for node in rule.operands) + 4 * _gathers(rule)
    if instance.is_paged and _gathers(rule):
        return 4  # The serving kernels have the fewest registers to spare.
    if loads <= _MOST_LOADS_UNDIVIDED:
        # The sums of gradients take registers too, which the widest fragments can't spare.
        return 8 if instance.wanted_gradients and rule.role == "score" else 16
    return int(2 ** int(math.log2(max(_LOADS_IN_A_RUN // loads, 1))))


def _shared(instance: Instance, rule: Rule) -> list[str]:
    places = instance.places(rule)
    origin = f"site.of_head<int>({places[rule.diagonal_origin]})" if rule.diagonal_origin else "0"
    visits = [
        f"on_{kind}(site.row<{type_of(node)}>({place}));"
        for kind in _VECTORS
        for node, place in places.items()
        if node.param[0] == kind
    ]
    return [
        _flag("kIsPacked", instance.is_packed),
        f"static constexpr int kGroupsInARun = {_groups_in_a_run(instance, rule)};",
        *_function("", "int diagonal_origin(const rule::Site& site)", [f"return {origin};"]),
        *_function(
            "Q K D",
            "void for_each_vector(const rule::Site& site, Q on_query, K on_key, D on_diagonal)",
            visits,
        ),
    ]


def _returning(statements: Values | Intervals, root: Node) -> list[str]:
    result = statements(root)
    return [*statements.lines, f"return {result};"]


def _mask(instance: Instance, rule: Rule) -> list[str]:
    places = instance.places(rule)
    at_entry, in_tile = (_returning(kind(places), rule.root) for kind in (Values, Intervals))
    return [
        _flag("kHasMap", instance.has_map),
        *_function("Entry", "bool is_visible(const Entry& at)", at_entry),
        *_function("Tile", "Interval visibility(const Tile& at)", in_tile),
    ]


def _score(instance: Instance, rule: Rule) -> list[str]:
    logit = relax.relaxed(rule.root, math.log2(math.e), is_rough=instance.dtype == "bfloat16")
    body = _returning(Values(instance.places(rule)), logit)
    return [
        f"using Bias = {_ELEMENTS[instance.bias_dtype] if instance.bias_dtype else 'void'};",
        _flag("kHasDropout", instance.has_dropout),
        _flag("kGathers", _gathers(rule) > 0),
        *_function("Entry", f"float logit({_LOGIT_PARAMETERS})", body),
        *(_pull(instance, rule) if instance.is_backward else []),
        *(_slope(instance, rule) if instance.is_tangent else []),
    ]


def _slope(instance: Instance, rule: Rule) -> list[str]:
    partial = derivative.derivative(rule.root, relax.SCORE) or e.const(0, e.FLOAT32)
    slope = relax.relaxed(partial, is_rough=instance.dtype == "bfloat16")
    body = _returning(Values(instance.places(rule)), slope)
    return _function("Entry", f"float slope({_LOGIT_PARAMETERS})", body)


def _pull(instance: Instance, rule: Rule) -> list[str]:
    places = instance.places(rule)
    values, members, needs_score, d_score = Values(places), [], False, "0"
    for leaf in derivative.sources(rule.root):
        operand = leaf.args[0] if leaf.op == "read" else leaf
        is_wanted = places.get(operand) in instance.wanted_gradients or (
            leaf == relax.SCORE or (leaf == _BIAS and instance.wants_bias_gradient)
        )
        partial = derivative.derivative(rule.root, leaf) if is_wanted else None
        if partial is None:
            continue
        needs_score |= "score" in partial.inputs or (leaf.op == "read" and "score" in leaf.inputs)
        factor = values(relax.relaxed(partial, is_rough=instance.dtype == "bfloat16"))
        # Where the key is hidden the factor may be NaN.
        term = f"dz * {factor}" if partial.op == "const" else f"is_live ? dz * {factor} : 0"
        if leaf == relax.SCORE:
            d_score = term
        elif leaf == _BIAS:
            values.lines.append(f"add_to_bias({term});")
        elif leaf.op == "read":
            index = values.index(relax.exact(leaf))
            values.lines.append(f"target.add({places[operand]}, {index}, {term});")
        else:
            members.append((leaf.param[0].title(), places[leaf]))
            values.lines.append(f"sums.of_{places[leaf]}.add(r, c, {term});")
    ends = [f"of_{place}.end_group(target, group);" for _, place in members]
    gradients = [
        *(f"rule::{kind}Gradient<{place}> of_{place};" for kind, place in members),
        "template <typename Target>",
        *_block("JF_HOST_DEVICE void end_group(const Target& target, int group)", ends),
    ]
    signature = (
        f"float pull({_LOGIT_PARAMETERS}, float dz, bool is_live, int r, int c, Gradients& sums, "
        "const Target& target, AddToBias add_to_bias)"
    )
    return [
        _flag("kPullNeedsScore", needs_score),
        *_block("struct Gradients", gradients, "};"),
        *_function("Entry Target AddToBias", signature, [*values.lines, f"return {d_score};"]),
    ]
