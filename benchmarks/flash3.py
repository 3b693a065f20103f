"""FlashAttention-3 as an extra peer, where `flash-attn3-jax` is installed."""

import importlib
import importlib.util
from typing import Any

import jax

from benchmarks.case import Function

NAME = "FlashAttention-3"
_MODULE = "flash_attn3_jax"
_HEAD_SIZE = 128  # The published wheels have no other.


def peers(
    head_size: int, is_causal: bool = False, local_window_size: tuple[int, int] | None = None
) -> dict[str, Function]:
    """`Case.extra_peers`, which is empty where it can't run."""
    if head_size != _HEAD_SIZE or importlib.util.find_spec(_MODULE) is None:
        return {}

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
        # Importing it here lets a broken installation fail only its own rows.
        flash_mha = importlib.import_module(_MODULE).flash_mha
        window = local_window_size or (-1, -1)
        return flash_mha(query, key, value, is_causal=is_causal, window_size=window)

    return {NAME: attend}
