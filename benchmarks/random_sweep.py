"""Seeded shapes and options that nobody has tuned to, through each interface that users call."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

import jax_fused
import jax_fused.equinox
import jax_fused.flax
from benchmarks.attention import cudnn
from benchmarks.case import Case, Function, forward_and_train, normal
from benchmarks.chance import Chance
from benchmarks.pages import paginate
from benchmarks.sweep import MAX_XLA_SCORES, MIN_SPEEDUP

COUNT = 72
_MOST_ENTRIES, _MOST_SCORES = 2**27, 2**32
_MOST_STORED_SCORES = 2**28  # where they, or a mask or bias, lie in memory


@dataclasses.dataclass(frozen=True)
class Draw:
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    dtype: str
    options: tuple[str, ...]

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    @property
    def suits_cudnn(self) -> bool:
        is_even = self.queries % 2 == 0 and self.keys % 2 == 0
        return self.dtype != "float32" and is_even and self.size <= 256

    def fits(self) -> bool:
        is_stored = not self.suits_cudnn or bool({"mask", "bias"} & set(self.options))
        rows = self.batch * (self.queries * self.heads + self.keys * self.key_heads)
        most = _MOST_STORED_SCORES if is_stored else _MOST_SCORES
        return rows * self.size <= _MOST_ENTRIES and self.scores <= most

    def arguments(self) -> list[Any]:
        """The queries, keys and values, and the keywords that are arrays."""
        query = normal(0, (self.batch, self.queries, self.heads, self.size), self.dtype)
        key_shape = (self.batch, self.keys, self.key_heads, self.size)
        arrays = {}
        if "bias" in self.options:
            arrays["bias"] = normal(4, (1, self.heads, self.queries, self.keys), self.dtype)
        if "mask" in self.options:
            is_shown = normal(5, (self.batch, 1, self.queries, self.keys)) > -1
            arrays["mask"] = is_shown.at[..., 0].set(True)
        if "lengths" in self.options:
            lengths = jax.random.randint(jax.random.key(6), (self.batch,), 1, self.keys + 1)
            arrays |= {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return [query, *(normal(seed, key_shape, self.dtype) for seed in (1, 2)), arrays]

    def bound(self, attend: Function) -> Function:
        static: dict[str, Any] = {"is_causal": bool({"causal", "window"} & set(self.options))}
        if "window" in self.options:
            # With one key in sight, two of the gradients are zero and have no relative error.
            static["local_window_size"] = (max(self.keys // 5, 1), 0)
        return lambda query, key, value, arrays: attend(query, key, value, **arrays, **static)

    def peers(self) -> dict[str, Function]:
        peers: dict[str, Function] = {"cuDNN": cudnn} if self.suits_cudnn else {}
        if not peers or self.scores <= MAX_XLA_SCORES:
            peers["XLA"] = functools.partial(jax.nn.dot_product_attention, implementation="xla")
        return peers

    def __str__(self) -> str:
        sizes = f"[{self.batch}, {self.queries} x {self.keys}, {self.heads} / {self.key_heads}"
        return " ".join([f"{sizes}, {self.size}]", self.dtype, *self.options])


def _draw(random: Chance, interface: str) -> Draw:
    one_of, spread = random.one_of, random.spread
    queries = keys = spread(4, 20000, one_of(1, 2, 16, 16, 128))
    heads, options = one_of(1, 4, 6, 8, 12, 16, 20, 32), [one_of("", "causal", "causal")]
    key_heads = one_of(heads, heads, max(heads // one_of(2, heads), 1))
    if interface == "paged_attention":
        queries, keys, options = 1, spread(64, 60000, 16), []
    elif interface == "packed_attention":
        options = [*options, "lengths"]
    elif interface != "qkv_attention" and random.happens(0.2):
        keys, options = spread(4, 20000, 2), [one_of("", "", "mask", "bias")]
    elif random.happens(0.5):
        options = one_of(["window"], [*options, one_of("lengths", "mask", "bias")])
    if interface == "Flax":
        options = [own for own in options if own not in ("window", "lengths")]
    if interface == "Equinox":
        key_heads = heads
    return Draw(
        spread(1, 2048),
        queries,
        keys,
        heads,
        key_heads,
        one_of(16, 32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 160, 256),
        one_of("bfloat16", "bfloat16", "bfloat16", "float16", "float32"),
        tuple(filter(None, options)),
    )


def _example_by_example(attend: Function) -> Function:
    def mapped(query: Any, key: Any, value: Any, bias: Any = None, **options: Any) -> Any:
        own = {name: x for name, x in options.items() if isinstance(x, jax.Array)}
        return jax.vmap(lambda x, own: attend(*x, bias, **options | own))((query, key, value), own)

    return mapped


def _case(draw: Draw, ours: Function, around: Callable[[Function], Function] = lambda f: f) -> Case:
    peers = {name: draw.bound(around(peer)) for name, peer in draw.peers().items()}
    return Case("", draw.arguments, draw.bound(ours), peers, MIN_SPEEDUP)


def _installed(draw: Draw) -> Case:
    """It is traced here, as an installation would reach the cases that compile beside it."""
    with jax_fused.install():
        case = _case(draw, jax.nn.dot_product_attention)
        traced = jax.make_jaxpr(case.ours)(*jax.eval_shape(case.arguments))
    return dataclasses.replace(case, ours=lambda *x: jaxpr_as_fun(traced)(*jax.tree.leaves(x))[0])


def _in_equinox(draw: Draw) -> Case:
    """Both sides have the layer's projections."""
    width = draw.heads * draw.size

    def layer() -> Any:
        key, dtype = jax.random.key(7), jnp.dtype(draw.dtype)
        return jax_fused.equinox.MultiheadAttention(draw.heads, width, dtype=dtype, key=key)

    def arguments() -> list[Any]:
        *inputs, arrays = draw.arguments()
        return [*inputs, arrays | {"weights": eqx.filter(layer(), eqx.is_array)}]

    def ours(*inputs: jax.Array, weights: Any, **options: Any) -> Any:
        whole = eqx.combine(weights, eqx.filter_eval_shape(layer))

        def attend(query: Any, key: Any, value: Any, bias: Any, **own: Any) -> Any:
            rows = (x.reshape(len(x), width) for x in (query, key, value))
            return whole(*rows, bias=bias, **own).reshape(query.shape)

        return _example_by_example(attend)(*inputs, **options)

    def projected(linear: Any, x: jax.Array) -> jax.Array:
        return jnp.matmul(x.reshape(-1, width), linear.weight.T).reshape(x.shape)

    def around(attend: Function) -> Function:
        def theirs(*inputs: jax.Array, weights: Any, **options: Any) -> Any:
            linears = weights.query_proj, weights.key_proj, weights.value_proj
            output = attend(*map(projected, linears, inputs), **options)
            return projected(weights.output_proj, output)

        return theirs

    return dataclasses.replace(_case(draw, ours, around), arguments=arguments)


def _in_one_projection(draw: Draw) -> Case:
    """Both sides start from the projection, which a barrier makes them write."""

    def joined(*inputs: jax.Array) -> Any:
        return jax.lax.optimization_barrier(jnp.concatenate(inputs, -2))

    def ours(*inputs: jax.Array, **options: Any) -> Any:
        return jax_fused.qkv_attention(joined(*inputs), draw.key_heads, **options)

    def around(attend: Function) -> Function:
        ends = [draw.heads, draw.heads + draw.key_heads]
        return lambda *inputs, **options: attend(*jnp.split(joined(*inputs), ends, -2), **options)

    return _case(draw, ours, around)


def _in_pages(draw: Draw) -> Case:
    """The peers get a contiguous cache."""

    def arguments() -> list[Any]:
        query, key, value, _ = draw.arguments()
        return [query, key, value, paginate(key, value)]

    peers = draw.peers() | ({} if draw.dtype == "float32" else {"cuDNN": cudnn})
    return Case(
        "",
        arguments,
        lambda query, _, __, paged: jax_fused.paged_attention(query, *paged),
        {name: lambda *x, peer=peer: peer(*x[:3]) for name, peer in peers.items()},
        MIN_SPEEDUP,
    )


def _packed(draw: Draw) -> Case:
    """The peers get padded sequences, with their lengths."""
    lengths = np.random.default_rng(0).integers(1, draw.keys + 1, draw.batch, np.int32)
    live = np.flatnonzero(np.arange(draw.keys) < lengths[:, None])

    def rows(padded: jax.Array) -> jax.Array:
        return padded.reshape(-1, *padded.shape[2:])[live] if padded.ndim == 4 else padded

    def padded_arguments() -> list[Any]:
        *inputs, arrays = draw.arguments()
        return [*inputs, dict.fromkeys(arrays, jnp.asarray(lengths))]

    def arguments() -> list[Any]:
        return [*map(rows, draw.arguments()[:3]), jnp.asarray(np.cumsum([0, *lengths]))]

    ours = functools.partial(jax_fused.packed_attention, is_causal="causal" in draw.options)
    case = _case(draw, ours)
    return dataclasses.replace(
        case, arguments=arguments, ours=ours, peer_arguments=padded_arguments, defined_part=rows
    )


def cases(count: int = COUNT, fits: Callable[[Draw], bool] = Draw.fits) -> Iterator[Case]:
    attend = jax_fused.dot_product_attention
    interfaces: dict[str, Callable[[Draw], Case]] = {
        "jit": functools.partial(_case, ours=attend),
        "vmap": functools.partial(_case, ours=_example_by_example(attend)),
        "install": _installed,
        "Flax": functools.partial(_case, ours=jax_fused.flax.dot_product_attention),
        "Equinox": _in_equinox,
        "qkv_attention": _in_one_projection,
        "paged_attention": _in_pages,
        "packed_attention": _packed,
        "eager": lambda draw: dataclasses.replace(_case(draw, attend), is_eager=True),
    }
    for seed in range(count):
        random, interface = Chance(seed), list(interfaces)[seed % len(interfaces)]
        while not fits(draw := _draw(random, interface)):
            pass
        name = f"random {seed} {interface} {draw}"
        case = dataclasses.replace(interfaces[interface](draw), name=name)
        yield from [case] if interface == "paged_attention" else forward_and_train(case)
