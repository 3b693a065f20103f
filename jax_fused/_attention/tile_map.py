"""A mask as the fused kernels read it: a class for each tile, and bits for the mixed tiles.

The layout is that of ffi/kernels/attention/policy/tile_map.h.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fused._attention.operands import Operands, operand
from jax_fused._core import custom_call, logits
from jax_fused._core.primitive import Arrays, Kernel, Shapes

TILE = 128

_EMPTY, _FULL, _MIXED = range(3)
_WORDS = 4 * TILE  # of a tile, in each of its two orientations


def count_tiles(size: int) -> int:
    return -(-size // TILE)


def types(
    batch: tuple[int, ...], heads: int, queries: int, keys: int
) -> dict[str, jax.ShapeDtypeStruct]:
    """Of the map of such a mask."""
    tiles = (*batch, heads, count_tiles(queries), count_tiles(keys))
    return {
        "mask_classes": jax.ShapeDtypeStruct(tiles, jnp.uint8),
        "mask_bits": jax.ShapeDtypeStruct((*tiles, 2 * _WORDS), jnp.uint32),
    }


def in_whole_tiles(x: jax.Array, axes: int, mode: str) -> jax.Array:
    """`x` with its last `axes` axes padded, as `jnp.pad` does in `mode`."""
    widths = [(0, 0)] * (x.ndim - axes) + [(0, -size % TILE) for size in x.shape[-axes:]]
    return jnp.pad(x, widths, mode) if any(after for _, after in widths) else x


@dataclasses.dataclass(frozen=True)
class TileMap(Kernel, name="tile_map"):
    whole = "tsw"

    def axes(self, name: str) -> str:
        return operand(name).axes

    def argument(self, name: str) -> str | None:
        return "mask" if name == "mask" else None

    def granules(self, x: Arrays) -> dict[str, int]:
        return {"t": TILE}

    def results(self, x: Arrays) -> Shapes:
        return {name: (a.shape, a.dtype) for name, a in types((), *x["mask"].shape[-3:]).items()}

    def plain(self, x: Arrays) -> Arrays:
        *leading, down, across = self.shapes(x)["mask_classes"].shape
        visible = in_whole_tiles(x["mask"].astype(bool), 2, "edge")
        tiles = visible.reshape(*leading, down, TILE, across, TILE).swapaxes(-3, -2)
        mixed = jnp.where(tiles.any((-2, -1)), _MIXED, _EMPTY)
        return {
            "mask_classes": jnp.where(tiles.all((-2, -1)), _FULL, mixed).astype(jnp.uint8),
            "mask_bits": jnp.concatenate([_words(tiles), _words(tiles.mT)], -1),
        }

    def cuda(self, x: Arrays, out: dict[str, jax.ShapeDtypeStruct]) -> Arrays:
        return custom_call.call("tile_map", [x["mask"]], {**out})


def _bit_numbers(rank: int) -> jax.Array:
    """For a row of a tile, taken as [16, word, 2]."""
    return (2 * logits.indices(16, -3, rank) + logits.indices(2, -1, rank)).astype(jnp.uint32)


def _words(tiles: jax.Array) -> jax.Array:
    bits = tiles.reshape(*tiles.shape[:-1], 16, 4, 2).astype(jnp.uint32)
    words = (bits << _bit_numbers(bits.ndim)).sum((-3, -1), jnp.uint32)
    return words.reshape(*tiles.shape[:-2], _WORDS)


def with_map(x: Arrays) -> Arrays:
    """The operands with their mask, if any, as a map."""
    if Operands(x).mask is None:
        return x
    others = {name: array for name, array in x.items() if name != "mask"}
    return others | TileMap().bind({"mask": jax.lax.stop_gradient(x["mask"])})


def with_mask(x: Arrays) -> Arrays:
    """The reverse of `with_map`."""
    if Operands(x).mask_classes is None:
        return x
    classes = x["mask_classes"][..., None, None]
    *leading, down, across = x["mask_classes"].shape
    words = x["mask_bits"][..., :_WORDS].reshape(*leading, down, across, TILE, 1, 4, 1)
    bits = (words >> _bit_numbers(words.ndim) & 1).reshape(*leading, down, across, TILE, TILE)
    tiles = jnp.where(classes == _MIXED, bits == 1, classes == _FULL)
    mask = tiles.swapaxes(-3, -2).reshape(*leading, down * TILE, across * TILE)
    # One tile that stands for several is a broadcast axis.
    queries, keys = (
        size if count == count_tiles(size) else 1
        for size, count in ((x["query"].shape[-3], down), (x["key"].shape[-3], across))
    )
    others = {name: array for name, array in x.items() if not name.startswith("mask_")}
    return others | {"mask": mask[..., :queries, :keys]}
