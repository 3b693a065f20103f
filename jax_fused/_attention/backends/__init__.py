"""The table of back ends."""

from jax_fused._attention.backends import lists
from jax_fused._attention.backends.base import Backend
from jax_fused._attention.backends.blockwise import Blockwise
from jax_fused._attention.backends.composed import Composed
from jax_fused._attention.backends.cudnn import Cudnn
from jax_fused._attention.backends.decode import Decode
from jax_fused._attention.backends.float32 import HopperFloat32
from jax_fused._attention.backends.hopper import Hopper
from jax_fused._attention.backends.light import Light
from jax_fused._attention.backends.lists_as_mask import ListsAsMask
from jax_fused._attention.backends.listwise import Listwise
from jax_fused._attention.backends.pagewise import Pagewise
from jax_fused._attention.backends.portable import Portable
from jax_fused._attention.backends.quantized import HopperQuantized
from jax_fused._attention.backends.serving import HopperServing, PortableServing
from jax_fused._attention.backends.short import Short
from jax_fused._attention.backends.short_packed import ShortPacked

# In order of preference, which settles ties.
_FIRST = (Cudnn(), HopperServing(), PortableServing(), HopperQuantized())
_SMALL = (Short(), ShortPacked(), Decode(), Light())
_GENERAL = (Hopper(), HopperFloat32(), Portable(), Composed(), Blockwise(), Pagewise())
_OVER_LISTS = (ListsAsMask(), *lists.IN_ORDER, Listwise())
BACKENDS: dict[str, Backend] = {
    own.name: own for own in (*_FIRST, *_SMALL, *_GENERAL, *_OVER_LISTS)
}
