"""Writes the source of a call's rules.

Each rule becomes a struct for ffi/kernels/attention/policy/rule.cuh. Both kinds have:

  kIsPacked         whether the sequences lie end to end
  kGroupsInARun     how many groups of 8 columns may have their loads in flight together
  diagonal_origin   where a diagonal's vector has distance 0
  for_each_vector   the vectors, so that they can be fetched early

A mask has `is_visible` for an entry and `visibility` for a tile. For a fragment, `is_visible` comes
in parts: `for_each_repeating_term` has those that are the same for several of a thread's columns,
and `other_terms_hold` the rest.

A score has `logit`, in base 2, `slope`, its derivative by the score, and `pull`, which takes the
logit's gradient to those of the score, the bias and the operands.
"""

import math
from collections.abc import Iterable

from jax_fused._attention.rules import derivative, on_host, relax
from jax_fused._attention.rules import expression as e
from jax_fused._attention.rules.expression import Node
from jax_fused._attention.rules.hoist import Rule
from jax_fused._attention.rules.instance import MOST_BOOST_BITS, Instance
from jax_fused._attention.rules.statements import TYPES, Intervals, Values, type_of

ELEMENTS = {"float16": "f16", "bfloat16": "bf16", "float32": "float"}
_BIAS = e.input_node("bias", e.FLOAT32)
_VECTORS = ("query", "key", "diagonal")
_LOGIT_PARAMETERS = "const Entry& at, float product, float scale, float bias"
# Dividing a tile's loads into runs saves registers, but each run then waits for its own. That pays
# only for a rule with more loads in a group than this.
_MOST_LOADS_UNDIVIDED = 6
_LOADS_IN_A_RUN = 48
_OPERATIONS_OF = {"and": 0, "read": 6}  # A comparison does its `and` too.
_COLUMN_BITS = 0b1111001  # in which the columns of one thread differ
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


def structs(instance: Instance) -> str:
    lines = ["namespace interval = rule::interval;", "using interval::Interval;"]
    if mask := instance.mask:
        lines += _block("struct Mask", [*_shared(instance, mask), *_mask(instance, mask)], "};")
    if score := instance.score:
        lines += _block("struct Score", [*_shared(instance, score), *_score(instance, score)], "};")
    return "\n".join(lines)


def _block(head: str, body: Iterable[str], end: str = "}") -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in body), end]


def _function(templates: str, signature: str, body: Iterable[str]) -> list[str]:
    listed = ", ".join(f"typename {name}" for name in templates.split())
    head = [f"template <{listed}>"] if listed else []
    return [*head, *_block(f"static JF_HOST_DEVICE {signature}", body)]


def _flag(name: str, value: bool) -> str:
    return f"static constexpr bool {name} = {'true' if value else 'false'};"


def _gathers(rule: Rule) -> list[Node]:
    """The loads that each entry may have to itself."""
    exact = e.rewritten(rule.root, Values({}).simplified)[rule.root]
    return [node for node in e.walk(exact) if node.op == "read" or node == _BIAS]


def _column_bits(node: Node, instance: Instance) -> int:
    """Those of a thread's columns that a value depends on. Vectors that repeat leave fewer."""
    bits, position = 0, "i" if instance.is_backward else "j"
    for leaf in e.walk(node):
        if leaf == _BIAS or (position in leaf.inputs and not leaf.args):
            bits |= leaf.param[3] if leaf.op == "operand" and leaf.param[3:] else _COLUMN_BITS
    return bits & _COLUMN_BITS


def _distinct_share(node: Node, instance: Instance) -> float:
    return 2.0 ** (_column_bits(node, instance).bit_count() - _COLUMN_BITS.bit_count())


def _groups_in_a_run(instance: Instance, rule: Rule) -> int:
    columns = "query" if instance.is_backward else "key"
    vectors = [node for node in rule.operands if node.param[0] in (columns, "diagonal")]
    loads = sum(2 * _distinct_share(node, instance) for node in vectors)
    loads += sum(4 * _distinct_share(node, instance) for node in _gathers(rule))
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


def _terms_by_bits(instance: Instance, rule: Rule) -> dict[int, Node]:
    """Those that must all hold, joined where they depend on the same bits of a column."""
    by_bits: dict[int, Node] = {}
    for term in on_host.conjuncts(rule.root):
        bits = _column_bits(term, instance)
        by_bits[bits] = e.apply("and", by_bits[bits], term) if bits in by_bits else term
    return by_bits


def operations_for_each_score(instance: Instance) -> int:
    """Of the mask's terms that don't repeat, in a mixed tile."""
    assert instance.mask is not None
    others = _terms_by_bits(instance, instance.mask).get(_COLUMN_BITS)
    own = (node for node in (e.walk(others) if others else ()) if node.inputs >= {"i", "j"})
    return sum(_OPERATIONS_OF.get(node.op, 1) for node in own)


def _mask(instance: Instance, rule: Rule) -> list[str]:
    places = instance.places(rule)
    at_entry, in_tile = (_returning(kind(places), rule.root) for kind in (Values, Intervals))
    by_bits = _terms_by_bits(instance, rule)
    others = _returning(Values(places), by_bits.pop(_COLUMN_BITS, e.const(True, e.BOOL)))
    visits = [
        line
        for bits, term in by_bits.items()
        for line in _block(
            f"visit(rule::Constant<{bits:d}>(), [](const auto& at)",
            _returning(Values(places), term),
            "});",
        )
    ]
    return [
        _flag("kHasMap", instance.has_map),
        *_function("Visit", "void for_each_repeating_term(Visit visit)", visits),
        *_function("Entry", "bool other_terms_hold(const Entry& at)", others),
        *_function("Entry", "bool is_visible(const Entry& at)", at_entry),
        *_function("Tile", "Interval visibility(const Tile& at)", in_tile),
    ]


def _score(instance: Instance, rule: Rule) -> list[str]:
    logit = relax.relaxed(rule.root, math.log2(math.e), is_rough=instance.dtype == "bfloat16")
    body = _returning(Values(instance.places(rule)), logit)
    return [
        f"using Bias = {ELEMENTS[instance.bias_dtype] if instance.bias_dtype else 'void'};",
        _flag("kHasDropout", instance.has_dropout),
        f"static constexpr int kWeightBoost = {MOST_BOOST_BITS * instance.has_boosted_weights};",
        _flag("kGathers", bool(_gathers(rule))),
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
        elif instance.has_lists:  # Its entries have no neighbours to be summed with.
            kind, place = leaf.param[0], places[leaf]
            index = f"target.site.{kind}_index({place if kind == 'head' else ''})"
            values.lines.append(f"target.add({place}, {index}, {term});")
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
