"""Steps of a server: `paged_attention` in all its forms, each with its result in float64 NumPy.

`case` builds one from its sizes, `random_case` draws one, and `Case.check(implementation)` runs it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from support import oracle
from support.arrays import Random, with_nans
from support.estimate import Expected
from support.inference import GROUPS, PAGE_SIZES, UNUSED_IDS
from support.problem import Problem
from support.strategies import Choices

FLOAT8 = "float8_e4m3fn"
POOLS = ("key_pages", "value_pages", "key_scale", "value_scale")


class Rule(NamedTuple):
    """`function` takes NumPy or `jax.numpy`, the case's tables, and then the rule's arguments."""

    keyword: str
    function: Callable
    # From the random source, the number of heads, and each sequence's new tokens and length.
    make_tables: Callable

    def __repr__(self):
        return self.function.__name__


def _in_lineage(xp, tables, b, h, i, j):
    node, other = i - tables["roots"][b], j - tables["roots"][b]
    last = len(tables["lineage"]) - 1
    return (other < 0) | tables["lineage"][xp.clip(node, 0, last), xp.clip(other, 0, last)]


def _draft_tree(random, heads, new, lengths):
    lineage = np.eye(max(new.max(initial=0), 1), dtype=bool)
    for node in range(1, len(lineage)):
        lineage[node] |= lineage[random.integers((), 0, node - 1)]
    return {"lineage": lineage, "roots": np.ravel(lengths - new)}


def _in_window(xp, tables, b, h, i, j):
    return i - j <= tables["window"]


def _traced_window(random, heads, new, lengths):
    return {"window": random.integers((), 0, lengths.max(initial=0) // 2)}


def _in_stripes(xp, tables, b, h, i, j):
    """It hides whole blocks of keys, and parts of others."""
    return ((j // 160 + b) % 3 != 1) & ((i + j) % (3 + h) != 0)


def _by_distance(xp, tables, score, b, h, i, j):
    return score + tables["of_distance"][h, xp.clip(j - i, -40, 40) + 40]


def _of_distance(random, heads, new, lengths):
    return {"of_distance": random.normal((heads, 81))}


def _by_every_index(xp, tables, score, b, h, i, j):
    gain = tables["of_sequence"][b] * tables["of_query"][h, i % 7]
    return gain * score + tables["of_key"][h, j % 11] + tables["of_own_key"][b, j % 13]


def _of_every_index(random, heads, new, lengths):
    return {
        "of_sequence": random.uniform(lengths.size, 0.5, 1.5),
        "of_query": random.uniform((heads, 7), 0.5, 1.5),
        "of_key": random.normal((heads, 11)),
        "of_own_key": random.normal((lengths.size, 13)),
    }


MASKS = {
    "draft_tree": Rule("mask_mod", _in_lineage, _draft_tree),
    "traced_window": Rule("mask_mod", _in_window, _traced_window),
    "stripes": Rule("mask_mod", _in_stripes, lambda *_: {}),
}
SCORES = {
    "distance": Rule("score_mod", _by_distance, _of_distance),
    "every_index": Rule("score_mod", _by_every_index, _of_every_index),
}
RULES = MASKS | SCORES


class Case(Problem):
    """One call. Its option `rules` holds `Rule`s, which read the traced argument `tables`.

    Its pools have the default layout, and are transposed for the call if it has `heads_first`.
    """

    def __init__(self, **arguments):
        super().__init__("paged_attention", forward_only=True, **arguments)

    def replace(self, **arguments):
        return Case(**(self.arrays | self.options | arguments))

    def call(self, arrays, library=jax_fused):
        arguments = self.options | arrays
        tables = jax.tree.map(jnp.asarray, arguments.pop("tables", None))
        for rule in arguments.pop("rules", ()):
            arguments[rule.keyword] = functools.partial(rule.function, jnp, tables)
        for name in POOLS if arguments.get("heads_first") else ():
            if np.ndim(arguments.get(name)) == 4:
                arguments[name] = arguments[name].swapaxes(1, 2)
        return library.paged_attention(**arguments)

    @functools.cached_property
    def _solution(self):
        return expected_results(**self.arrays, **self.options), None

    def check(self, implementation=None, **how):
        """Holds the call to the oracle. `how` is the `library` and `transform` of a `Problem`."""
        print(self)  # Pytest shows it on failure.
        chosen = self.replace(implementation=implementation) if implementation else self
        Problem.check(chosen, **how)


def sequences(
    rows, block_tables, seq_lengths, capacity, query_seq_lengths=None, cu_seqlens=None, **_
):
    """Each sequence's index in the batch, its new rows' in `rows`, and its length, all clamped."""
    batch = block_tables.shape[:-1]
    lengths = np.broadcast_to(np.clip(np.int64(seq_lengths), 0, capacity), batch)
    if cu_seqlens is not None:
        places = [(x,) for x in oracle.sequence_rows(cu_seqlens, len(rows))]
    else:
        most = rows.shape[-3]
        counts = np.broadcast_to(most if query_seq_lengths is None else query_seq_lengths, batch)
        places = [(*at, slice(0, np.clip(counts[at], 0, most))) for at in np.ndindex(batch)]
    return [(at, x, int(lengths[at])) for at, x in zip(np.ndindex(batch), places, strict=True)]


def _reach(window):
    left = window[0] if isinstance(window, tuple) else window
    return math.inf if left is None else left


def _true_entries(stored, scale):
    factor = np.float64(1 if scale is None else scale)
    return stored.astype(np.float64) * (factor if factor.ndim > 1 else factor.reshape(-1, 1))


def _rules_as_options(rules, tables, number, heads, queries, length):
    h, i, j = np.ogrid[:heads, length - queries : length, :length]
    options = {}
    for rule in rules:
        function = functools.partial(rule.function, np, tables)
        if rule.keyword == "mask_mod":
            options["mask"] = function(number, h, i, j)
        else:
            options["final_logits"] = lambda z, function=function: function(z, number, h, i, j)
    return options


def expected_results(
    query,
    key_pages,
    value_pages,
    block_tables,
    seq_lengths,
    *,
    key_scale=None,
    value_scale=None,
    value_size=None,
    is_causal=True,
    alibi_slopes=None,
    return_residual=False,
    rules=(),
    tables=None,
    key_indices=None,
    heads_first=False,
    **options,
):
    """Copies each sequence out of its pages, and attends to it alone."""
    if value_pages is None:
        value_pages = key_pages[..., :value_size]
        value_scale = key_scale if value_scale is None else value_scale
    keys, values = _true_entries(key_pages, key_scale), _true_entries(value_pages, value_scale)
    page_size, heads = key_pages.shape[1], query.shape[-2]
    shape = (*query.shape[:-1], value_pages.shape[-1])
    real = np.dtype(oracle.accumulator_for(query.dtype))
    results = (
        Expected(np.zeros(shape), np.zeros(shape), query.dtype),
        Expected(np.full(shape[:-1], -np.inf), np.zeros(shape[:-1]), real),
    )
    # In any longer sequence too, all queries would stand beyond the table.
    longest = block_tables.shape[-1] * page_size + query.shape[-3]
    each = sequences(query, block_tables, seq_lengths, longest, **options)
    options.pop("query_seq_lengths", None)
    for number, (at, rows, length) in enumerate(each):
        queries, positions = len(query[rows]), np.arange(length)
        if queries == 0:
            continue
        read = functools.partial(oracle.read_pages, table=block_tables[at], length=length)
        is_behind = positions < length - queries - _reach(options.get("local_window_size"))
        key, value = (
            np.where(is_behind[:, None, None], 0, read(pages, missing=x))
            for pages, x in ((keys, np.nan), (values, 0))
        )
        is_missing = read(np.zeros(key_pages.shape[:2], bool), missing=True) & ~is_behind
        own = _rules_as_options(rules, tables, number, heads, queries, length)
        if key_indices is not None:
            own["key_indices"] = key_indices[rows]
        if alibi_slopes is not None:
            own["alibi_slopes"] = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[at]
        parts, _ = oracle.dot_product_attention(
            query[rows],
            key,
            value,
            is_causal=is_causal,
            query_offset=length - queries,
            return_residual=True,
            **own,
            **options,
        )
        for whole, part in zip(results, parts, strict=True):
            whole.value[rows], whole.tolerance[rows] = part.value, part.tolerance
            whole.has_nans |= is_missing.any()
    return results if return_residual else results[0]


def _poisoned_table(random, new, lengths, page_size, reach, spare_entries):
    """The table, and which slots hold a token. No page is named that the call mustn't read."""
    entries = np.arange(-(-lengths.max(initial=0) // page_size) + spare_entries)
    firsts, ends, new = entries * page_size, lengths[..., None], new[..., None]
    in_use = (new > 0) & (firsts < ends) & (firsts + page_size > ends - new - reach)
    # The first and the last page, which a clamped id would name, belong to nobody.
    count = int(in_use.sum()) + 3
    table = np.resize(np.int32(UNUSED_IDS), in_use.shape)
    table[in_use] = 1 + random.uniform(count - 2, 0, 1).argsort()[:-1]
    is_live = np.zeros((count, page_size), bool)
    is_live[table[in_use]] = (firsts[:, None] + np.arange(page_size) < ends[..., None])[in_use]
    return table, is_live


def case(
    new,
    lengths,
    *,
    ragged=True,
    heads=4,
    key_heads=2,
    head_size=16,
    value_size=None,
    latent=False,
    page_size=16,
    dtype="bfloat16",
    float8=False,
    scales=None,
    rules=(),
    spare_rows=3,
    spare_entries=2,
    seed=0,
    **options,
):
    """A step in which each sequence has `new` tokens, the last of its `lengths`.

    `scales` is None, "scalar", "heads" or "tokens", and `rules` has names from `RULES`. Other
    options go to the call. The pages are shuffled. NaN fills the rows that aren't new, the slots
    past a sequence's end and the pages that the call needn't read, whose table entries are wild.
    """
    random, lengths = Random(seed), np.asarray(lengths, np.int32)
    new = np.broadcast_to(np.asarray(new, np.int32), lengths.shape)
    reach = _reach(options.get("local_window_size"))
    table, is_live = _poisoned_table(random, new, lengths, page_size, reach, spare_entries)
    arguments = {"block_tables": table, "seq_lengths": lengths, "return_residual": True}

    def add_pages(name, size):
        entries = random.normal((*is_live.shape, key_heads, size), "float64")
        if scales:
            # Float8's entries then fill most of its range.
            bounds = (0.015, 0.05) if float8 else (0.3, 3)
            shapes = {"scalar": (), "heads": key_heads, "tokens": (*is_live.shape, key_heads, 1)}
            scale = random.uniform(shapes[scales], *bounds)
            if scales == "tokens":
                # A true entry may be rounded to the query's type, which a power of two survives.
                scale = 2 ** np.round(np.log2(scale) + random.integers(scale.shape, 0, 1))
                scale = with_nans(scale.astype("float32"), ~is_live[..., None, None])
            arguments[f"{name}_scale"] = scale
            entries = entries / (scale if scale.ndim > 1 else scale.reshape(-1, 1))
        stored = entries.clip(-448, 448).astype(FLOAT8 if float8 else dtype)
        arguments[f"{name}_pages"] = with_nans(stored, ~is_live[..., None, None])

    add_pages("key", head_size)
    if latent:
        arguments |= {"value_pages": None, "value_size": value_size or head_size}
    else:
        add_pages("value", value_size or head_size)

    if ragged:
        arguments["cu_seqlens"] = np.int32([0, *np.cumsum(new)])
        is_new = oracle.within_lengths(new.sum() + spare_rows, new.sum())
    else:
        is_new = oracle.within_lengths(max(new.max(initial=0), 1), new)
        if not is_new.all():
            arguments["query_seq_lengths"] = new
    query = random.normal((*is_new.shape, heads, head_size), dtype)
    arguments["query"] = with_nans(query, ~is_new[..., None, None])

    if rules:
        arguments["rules"] = tuple(RULES[name] for name in rules)
        each = [rule.make_tables(random, heads, new, lengths) for rule in arguments["rules"]]
        arguments["tables"] = {name: table for tables in each for name, table in tables.items()}
    return Case(**arguments | options)


# The sizes of keys and values, in the multiples of 16 that the kernels need for float8 pages.
HEAD_FORMS = {
    "narrow": [(64, 64), (64, 64), (16, 16), (32, 48), (48, 32)],
    "middle": [(128, 128), (128, 128), (80, 80), (96, 128), (128, 64)],
    "wide": [(256, 256), (192, 128), (160, 160)],
    "512": [(512, 512), (512, 512), (320, 272)],
    "latent": [(576, 512), (576, 512), (320, 256), (128, 128), (80, 64)],
}


def _draw_step(choose, is_long):
    """Each sequence's new tokens and length: decoding, drafts, prompts, chunks and idle rows."""

    def draw(kind):
        chunk = choose.one_of([choose.near([16, 32, 64, 128]), choose.between(17, 150)])
        new = {"decode": 1, "draft": choose.between(2, 16), "idle": 0, "empty": 0}.get(kind, chunk)
        edge = choose.near([64, 128, 256, 512, *([1024, 2048, 4096] if is_long else [])])
        length = choose.one_of([edge, choose.between(0, edge), choose.between(0, edge)])
        return new, {"prompt": new, "empty": 0}.get(kind, max(new, length))

    kinds = choose.one_of(
        [["decode"], ["draft", "decode"], *[["chunk", "prompt", "draft", *["decode"] * 3]] * 2]
    )
    others = kinds + ["idle", "empty"] * choose.chance(0.7)
    step = [draw(kinds[0]), *(draw(choose.one_of(others)) for _ in range(choose.between(0, 7)))]
    return np.int32(step)[choose.random.uniform(len(step), 0, 1).argsort()].T


def draw_options(choose, batch, heads, keys, head_size, dtype):
    random, share = choose.random, choose.one_of([0.1, 0.3, 0.5])
    options = {"is_causal": choose.chance(0.75), "reproducible": choose.chance(0.25)}
    if choose.chance():
        options["scale"] = choose.number([x * head_size**-0.5 for x in (0.5, 3, 8, -2)], dtype)
    if choose.chance(share):
        left = choose.one_of([0, choose.near([16, 64, 128, 256]), choose.between(0, keys)])
        options["local_window_size"] = choose.one_of([left, (left, 3), (left, None), (None, 2)])
    if choose.chance(share):
        shape, most = choose.one_of([heads, (*batch, heads)]), choose.one_of([4 / keys, 0.5])
        options["alibi_slopes"] = random.uniform(shape, 0, most)
    if choose.chance(share):
        options["logits_soft_cap"] = choose.one_of([0.5, 3, 30.0])
    if choose.chance(share):
        # Near the log-sum-exp of the keys, or the sink would hardly show.
        options["sinks"] = random.normal(heads, scale=3) + np.float32(math.log(keys))
    return options


def random_case(seed, dtype="bfloat16", form=None, *, with_rules=None, budget=400_000, **fixed):
    """A step with at most `budget` scores, and heads of a `form` from `HEAD_FORMS`.

    What is None is drawn, and `fixed` overrides what is drawn for `case`. Float32 queries get
    neither float8 pages nor heads above 256 unless asked, as no kernel takes those.
    """
    choose = Choices(seed=f"serving {seed} {dtype} {form}")
    is_half = np.dtype(dtype).itemsize == 2
    forms = list(HEAD_FORMS) if is_half else ["narrow", "middle", "wide"]
    form = form or choose.one_of(forms)
    head_size, value_size = choose.one_of(HEAD_FORMS[form])
    while True:
        new, lengths = _draw_step(choose, is_long=choose.chance(0.4))
        key_heads, group = choose.one_of([1, 1, 2, 3]), choose.one_of(GROUPS)
        if form == "latent":
            key_heads, group = choose.one_of([1, 1, 1, 2]), choose.one_of([1, 5, 16, 16, 64, 128])
        heads = key_heads * group
        entries = key_heads * lengths.sum() * head_size
        if heads * (new * lengths).sum() <= budget and entries <= 4 * budget:
            break

    ragged = fixed.get("ragged", choose.chance(0.65))
    float8 = fixed.get("float8", is_half and choose.chance(0.4))
    batch = () if ragged else lengths.shape
    drawn = draw_options(choose, batch, heads, int(lengths.max()), head_size, dtype)
    if choose.chance(0.35) if with_rules is None else with_rules:
        mask, score = choose.one_of(list(MASKS)), choose.one_of(list(SCORES))
        drawn["rules"] = choose.one_of([(mask,), (mask,), (score,), (mask, score)])
    drawn |= {
        "ragged": ragged,
        "heads": heads,
        "key_heads": key_heads,
        "head_size": head_size,
        "value_size": value_size,
        "latent": form == "latent",
        "page_size": choose.one_of(PAGE_SIZES),
        "float8": float8,
        "scales": choose.one_of(["scalar", "heads", *[None] * (1 if float8 else 8)]),
        "spare_rows": choose.one_of([0, 1, 5, 70]),
        "spare_entries": choose.one_of([0, 1, 2, 40]),
        "seed": choose.between(0, 2**31),
        "heads_first": choose.chance(0.25),
    }
    if float8 and choose.chance(0.35):
        drawn["scales"] = "tokens"
    return case(new, lengths, dtype=dtype, **drawn | fixed)


def with_prefixes(step, *groups):
    """Each group is a number of pages, and the sequences that take so many from the first."""
    tables = step.arrays["block_tables"].copy()
    flat = tables.reshape(-1, tables.shape[-1])
    for pages, (first, *others) in groups:
        flat[others, :pages] = flat[first, :pages]
    return step.replace(block_tables=tables)


def stored(new, dtype, scale=None):
    """What a cache of this type keeps of `new`: the quotient in float32, saturated and rounded."""
    if scale is None and new.dtype == dtype:
        return new
    real, most = oracle.accumulator_for(new.dtype), float(jnp.finfo(dtype).max)
    with np.errstate(over="ignore", invalid="ignore"):
        divisor = real(1 if scale is None else scale)
        quotient = new.astype(real) / (divisor if divisor.ndim > 1 else divisor.reshape(-1, 1))
    saturated = quotient.astype(np.float64).clip(-most, most)
    infinity = np.nan if np.dtype(dtype).name == FLOAT8 else quotient
    return np.where(np.isinf(new.astype(real)), infinity, saturated).astype(dtype)


def appended(pages, new, block_tables, seq_lengths, *, scale=None, **counts):
    """`append_pages`, token by token. One that has no place in a real page is dropped."""
    (count, page_size), written = pages.shape[:2], pages.copy()
    entries = stored(new, pages.dtype, scale)
    for at, rows, end in sequences(new, block_tables, seq_lengths, 2**31 - 1, **counts):
        for position, entry in enumerate(entries[rows], end - len(entries[rows])):
            index, slot = divmod(position, page_size)
            if 0 <= index < block_tables.shape[-1] and 0 <= block_tables[at][index] < count:
                written[block_tables[at][index], slot] = entry
    return written


def assert_same_bits(actual, expected):
    """But for those of NaN, whose sign means nothing."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    assert not (np.signbit(actual) != np.signbit(expected))[~np.isnan(expected)].any()


# Small steps that between them have every form, for the tests of meshes.
SAMPLES = {
    "ragged_float8": lambda: case(
        [1, 9, 0, 3], [40, 9, 7, 150], float8=True, scales="heads", sinks=np.float32([0, 1, 2, 3])
    ),
    "ragged_rules": lambda: case([4, 1, 8], [30, 140, 8], rules=("draft_tree", "distance")),
    "padded_latent": lambda: case(
        [4, 1], [9, 140], ragged=False, key_heads=1, latent=True, value_size=8, is_causal=False
    ),
    "shared_token_scales": lambda: with_prefixes(
        case(1, [300, 290] * 2, ragged=False, float8=True, scales="tokens", heads_first=True),
        (17, range(4)),
    ),
    "padded_rules": lambda: case(
        [4, 1], [9, 140], ragged=False, rules=("stripes", "every_index"), reproducible=True
    ),
}


def axes_of(step):
    """The overrides for `meshes.specs_of`. Ragged sequences are no batch axis."""
    by_rank = {0: "", 1: "n", 4: "..n."}
    axes = {name: by_rank[np.ndim(step.arrays.get(name))] for name in ("key_scale", "value_scale")}
    if step.arrays["key_pages"].shape[2] == 1:
        axes |= {"key_pages": "", "value_pages": ""}
    if "cu_seqlens" in step.arrays:
        axes |= {"query": ".n.", "block_tables": "", "seq_lengths": "", "output": (".n.", ".n")}
    return axes


def ragged_append():
    """A quantising `append_pages`, to be held to `appended`, and its overrides for `specs_of`."""
    x = case([1, 9, 0, 3], [40, 9, 7, 150], heads=2, float8=True, scales="heads").arrays
    arguments = {name: x[name] for name in ("block_tables", "seq_lengths", "cu_seqlens")}
    arguments |= {"pages": x["key_pages"], "new": x["query"], "scale": np.float32([2**-8, 2])}
    return Problem("append_pages", forward_only=True, **arguments), {"new": ".n.", "scale": "n"}
