"""Fast attention for JAX, and the CUDA kernels that surround it."""

from jax_fused import mods, reference
from jax_fused._attention.api.append import append_pages
from jax_fused._attention.api.dense import dot_product_attention
from jax_fused._attention.api.install import install
from jax_fused._attention.api.packed import packed_attention
from jax_fused._attention.api.paged import paged_attention
from jax_fused._attention.api.qkv import qkv_attention
from jax_fused._attention.api.ring import ring_attention
from jax_fused._attention.api.ring.zigzag import from_zigzag, to_zigzag
from jax_fused._attention.api.top_keys import top_keys
from jax_fused._attention.explain import explain
from jax_fused._core.extension import export_checks
from jax_fused._core.logits import alibi_slopes
from jax_fused._ops.dkv_chunks import reduce_dkv_chunks
from jax_fused._ops.merge import merge_attention
from jax_fused._ops.norm_rope import norm_rope
from jax_fused._ops.pad import pad_heads, unpad_heads
from jax_fused._ops.softmax import masked_softmax
from jax_fused._ops.split_k import reduce_split_k

__version__ = "0.3.0"

__all__ = [
    "alibi_slopes",
    "append_pages",
    "dot_product_attention",
    "explain",
    "export_checks",
    "from_zigzag",
    "install",
    "masked_softmax",
    "merge_attention",
    "mods",
    "norm_rope",
    "packed_attention",
    "pad_heads",
    "paged_attention",
    "qkv_attention",
    "reduce_dkv_chunks",
    "reduce_split_k",
    "reference",
    "ring_attention",
    "to_zigzag",
    "top_keys",
    "unpad_heads",
]
