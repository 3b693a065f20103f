"""Every operand and result of attention, with its axes."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass
class Operand:
    """A field of `Operands`.

    `axes` has a letter for each axis after the batch axes: t for queries, s for keys, n for heads,
    h and v for the head sizes, g for a key head's group, b for sequences or pages, and w and 2 for
    others. Key heads share the letter of the query heads, as they are sharded with them.
    """

    axes: str
    argument: str | None = None  # what the user calls it, for messages
    has_gradient: bool = False

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__[Array](self, operands: "Operands[Array]", owner: type) -> Array | None:
        return operands.arrays.get(self.name)


@dataclasses.dataclass(frozen=True)
class Operands[Array]:
    """A typed view of arrays by name, as the primitives carry them. One that is absent is None."""

    arrays: Mapping[str, Array]

    query = Operand("tnh", "query", has_gradient=True)
    key = Operand("snh", "key", has_gradient=True)
    value = Operand("snv", "value", has_gradient=True)
    # In place of those three: see `Layout`.
    qkv = Operand("sngh", "qkv", has_gradient=True)
    qk = Operand("sngh")
    scale = Operand("")
    bias = Operand("nts", "bias", has_gradient=True)
    slopes = Operand("nts", has_gradient=True)
    sinks = Operand("nts", has_gradient=True)
    # Visibility.
    offset = Operand("")
    query_lengths = Operand("")
    key_lengths = Operand("")
    mask = Operand("nts", "mask")
    mask_classes = Operand("nts", "mask")
    mask_bits = Operand("ntsw")
    query_segments = Operand("t", "segment_ids")
    key_segments = Operand("s", "segment_ids")
    key_indices = Operand("tnw", "key_indices")  # It has a row for each block of queries.
    # Packed sequences and pages.
    query_starts = Operand("b", "cu_seqlens")
    key_starts = Operand("b", "cu_seqlens_kv")
    sequence_offsets = Operand("b")
    block_tables = Operand("b", "block_tables")
    # The caller's `seq_lengths`, from which some kernels find `offset` and `key_lengths`.
    unclamped_lengths = Operand("", "seq_lengths")
    # Ragged queries over pages have these two, with `query_starts` and `sequence_offsets`.
    sequence_lengths = Operand("b", "seq_lengths")
    sequence_tables = Operand("bw", "block_tables")
    # What the pages' entries are multiplied by, for each query head.
    key_scales = Operand("nts", "key_scale")
    value_scales = Operand("nts", "value_scale")
    # The same for each row of the pools. A latent cache may have the keys' alone, for both.
    key_row_scales = Operand("snw", "key_scale")
    value_row_scales = Operand("snw", "value_scale")
    # Heads in 8 bits: see smoothing.py.
    key_means = Operand("bnh")
    balances = Operand("bnh")
    value_means = Operand("bnh")
    value_units = Operand("bnh")
    query_codes = Operand("nth")
    query_factors = Operand("n2t")
    code_tiles = Operand("nsh")
    # Dropout.
    seed = Operand("2")
    examples = Operand("")
    head_ids = Operand("nts")
    first_query = Operand("")
    # What the plain back ends derive from the others.
    first_key = Operand("")
    positions = Operand("nts")
    missing_keys = Operand("s")
    query_places = Operand("t")
    key_places = Operand("s")
    query_positions = Operand("t")
    key_positions = Operand("s")
    query_rows = Operand("t")
    query_sequences = Operand("t")
    query_reach = Operand("t")
    is_live = Operand("t")
    # Results of the forward pass. `split_lse` is the log-sum-exp as `row_max` and `log_sum`, which
    # large logits can't blur. The kernels keep it in base 2, and the plain back ends in base e.
    output = Operand("tnv")
    output_remainder = Operand("tnv")
    lse = Operand("tn")
    split_lse = Operand("tn2")
    max_logit = Operand("tn")
    key_weights = Operand("tnw")
    weights = Operand("nts")
    # The optional gradients, and the one that makes a pass a backward one.
    d_bias = Operand("nts")
    d_slopes = Operand("nts")
    d_sinks = Operand("nts")
    d_lse = Operand("tn")
    d_output = Operand("tnv")
    delta = Operand("tn")  # A handler gives it for the sinks' gradient.
    # Those of `top_keys` alone.
    grouped_query = Operand("tngh", "query", has_gradient=True)
    head_weights = Operand("tng", "weights", has_gradient=True)
    best_keys = Operand("tnw")
    key_scores = Operand("tnw")

    @property
    def is_packed(self) -> bool:
        """Whether sequences lie end to end: all of them, or the queries of a ragged step."""
        return self.query_starts is not None

    @property
    def is_ragged(self) -> bool:
        return self.sequence_tables is not None

    @property
    def has_segments(self) -> bool:
        return self.query_segments is not None


OPERANDS = {name: own for name, own in vars(Operands).items() if isinstance(own, Operand)}
# The operands of rules are named `rule_<score or mask>_<kind>_<number>`.
_RULE_AXES = {"head": "nb", "query": "nt", "key": "ns", "diagonal": "nw", "table": "nw"}
TANGENT = "tangent_"  # before the name of what an array is the tangent of
FOR_BACKWARD = ("output_remainder", "split_lse")  # the results that no caller sees
WHOLE = "shvgbw2"  # the axes that no back end can shard


def base_name(name: str) -> str:
    """That of the operand or result which this is a gradient or tangent of, if it is one."""
    while name.startswith(("d_", "tangent", "cotangent")):
        name = name.partition("_")[2]
    return name


def operand(name: str) -> Operand:
    """The row of an operand or result, or of a gradient or tangent of one."""
    if name != base_name(name):
        return Operand(operand(base_name(name)).axes)
    if name.startswith("rule_"):
        _, role, kind, _ = name.split("_")
        return Operand(_RULE_AXES[kind], f"what {role}_mod reads", has_gradient=role == "score")
    return OPERANDS[name]
