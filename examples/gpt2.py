"""GPT-2 in JAX, and its generation through a paged cache. generate.py is the program around it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jax_fused

Weights = dict[str, jax.Array]  # by the names of Hugging Face's checkpoints
Cache = list[tuple[jax.Array, jax.Array]]  # each layer's key pages and value pages
Attend = Callable[[int, jax.Array, jax.Array, jax.Array], jax.Array]  # layer, query, key, value


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    width: int
    positions: int
    vocabulary: int
    end_token: int
    epsilon: float

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.width
        block: dict[str, tuple[int, ...]] = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, 4 * width),
            "mlp.c_proj": (4 * width, width),
        }
        parts = {f"h.{i}.{name}": block[name] for i in range(self.layers) for name in block}
        parts["ln_f"] = (width,)
        return {
            "wte.weight": (self.vocabulary, width),
            "wpe.weight": (self.positions, width),
            **{f"{name}.weight": shape for name, shape in parts.items()},
            **{f"{name}.bias": shape[-1:] for name, shape in parts.items()},
        }


def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """Activations stay float32 in between: GPT-2's are too large for half precision to resolve."""
    return jnp.matmul(x.astype(matrix.dtype), matrix, preferred_element_type=jnp.float32)


def _transform(
    config: Config, weights: Weights, tokens: jax.Array, positions: jax.Array, attend: Attend
) -> jax.Array:
    """The final activations `[B, T, width]` of `tokens` `[B, T]`."""

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x - x.mean(-1, keepdims=True), epsilon=config.epsilon)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(name: str, x: jax.Array) -> jax.Array:
        return _product(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    table = weights["wte.weight"]
    x = table[tokens].astype(jnp.float32) + weights["wpe.weight"][positions]
    for layer in range(config.layers):
        block = f"h.{layer}"
        qkv = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).astype(table.dtype)
        heads = jnp.unstack(qkv.reshape(*tokens.shape, 3, config.heads, -1), axis=2)
        x += dense(f"{block}.attn.c_proj", attend(layer, *heads).reshape(x.shape))
        hidden = dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        x += dense(f"{block}.mlp.c_proj", jax.nn.gelu(hidden))
    return norm("ln_f", x)


@functools.partial(jax.jit, static_argnames="config")
def logits_without_cache(config: Config, weights: Weights, tokens: jax.Array) -> jax.Array:
    """The next token's logits at every position, `[B, T, vocabulary]`, in plain `jax.numpy`."""

    def attend(layer: int, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        scores = jnp.einsum("btnh,bsnh->bnts", query, key, preferred_element_type=jnp.float32)
        is_past = jnp.tri(tokens.shape[1], dtype=bool)
        shares = jax.nn.softmax(jnp.where(is_past, scores / math.sqrt(key.shape[-1]), -jnp.inf))
        return jnp.einsum("bnts,bsnh->btnh", shares, value)

    x = _transform(config, weights, tokens, jnp.arange(tokens.shape[1]), attend)
    return _product(x, weights["wte.weight"].T)


def empty_cache(config: Config, pages: int, page_size: int, dtype: DTypeLike) -> Cache:
    shape = (pages, page_size, config.heads, config.width // config.heads)
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.layers)]


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def step(
    config: Config,
    weights: Weights,
    cache: Cache,
    tokens: jax.Array,
    block_tables: jax.Array,
    lengths: jax.Array,
    new_lengths: jax.Array,
) -> tuple[jax.Array, Cache]:
    """Takes in each row's first `new_lengths` tokens, which bring its sequence to `lengths`.

    Returns the logits `[B, vocabulary]` of the token after them, and the updated cache. The tables
    and lengths are device values, so one compiled program serves every step of the same shape.
    """
    cache = list(cache)

    def attend(layer: int, query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        key_pages, value_pages = (
            jax_fused.append_pages(pages, new, block_tables, lengths, query_seq_lengths=new_lengths)
            for pages, new in zip(cache[layer], (key, value), strict=True)
        )
        cache[layer] = key_pages, value_pages
        return jax_fused.paged_attention(
            query, key_pages, value_pages, block_tables, lengths, query_seq_lengths=new_lengths
        )

    positions = (lengths - new_lengths)[:, None] + jnp.arange(tokens.shape[1])
    x = _transform(config, weights, tokens, positions, attend)
    last = x[jnp.arange(len(tokens)), new_lengths - 1]
    return _product(last, weights["wte.weight"].T), cache


class PageAllocator:
    """Hands out pages as the sequences grow, so that each one's pages end up scattered."""

    def __init__(self, final_lengths: Sequence[int], page_size: int) -> None:
        needed = [math.ceil(length / page_size) for length in final_lengths]
        self.page_size, self.pages = page_size, sum(needed)
        self._tables = np.full((len(needed), max(needed)), -1, np.int32)
        self._free = list(range(self.pages))

    def tables_for(self, lengths: np.ndarray) -> np.ndarray:
        is_needed = np.arange(self._tables.shape[1]) * self.page_size < lengths[:, None]
        for row, column in np.argwhere(is_needed & (self._tables < 0)):
            self._tables[row, column] = self._free.pop()
        return self._tables.copy()


def check_prompts(config: Config, prompts: Sequence[Sequence[int]], max_tokens: int) -> None:
    for number, prompt in enumerate(prompts, 1):
        if not prompt:
            raise ValueError(f"prompt {number} has no tokens")
        if len(prompt) + max_tokens > config.positions:
            raise ValueError(
                f"prompt {number} has {len(prompt)} tokens, and with {max_tokens} more it passes "
                f"the model's {config.positions} positions"
            )


def generate(
    config: Config,
    weights: Weights,
    prompts: Sequence[Sequence[int]],
    choose: Callable[[jax.Array], ArrayLike],
    *,
    max_tokens: int,
    page_size: int,
) -> Iterator[dict[int, int]]:
    """Yields, step by step, the next token of each prompt that hasn't ended, by its index.

    `choose` turns logits `[B, vocabulary]` into tokens `[B]`. A sequence ends with the end token.
    """
    check_prompts(config, prompts, max_tokens)
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    allocator = PageAllocator((lengths + max_tokens).tolist(), page_size)
    cache = empty_cache(config, allocator.pages, page_size, weights["wte.weight"].dtype)
    tokens = np.array([[*x, *[0] * (lengths.max() - len(x))] for x in prompts], np.int32)
    new_lengths = lengths
    for _ in range(max_tokens):
        tables = allocator.tables_for(lengths)
        logits, cache = step(config, weights, cache, tokens, tables, lengths, new_lengths)
        chosen = np.asarray(choose(logits), np.int32)
        yield {int(row): int(chosen[row]) for row in np.flatnonzero(new_lengths)}
        # A sequence that has ended stays in the batch with no new token, so no shape changes.
        new_lengths = ((new_lengths > 0) & (chosen != config.end_token)).astype(np.int32)
        if not new_lengths.any():
            return
        tokens, lengths = chosen[:, None], lengths + new_lengths
