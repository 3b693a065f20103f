"""Compiles FlexAttention for one rule, then times it whenever `benchmarks.flex` asks."""

import functools
import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from benchmarks.case import COTANGENT_SEED, Function, normal
from benchmarks.compare import sample
from benchmarks.flex import encode
from benchmarks.rule_set import BY_NAME, Rule
from benchmarks.torch_call import TorchCall

_BLOCK = 128
_ENTRIES_AT_ONCE = 2**25


def block_mask(rule: Rule, mask_mod: Function, device: Any) -> Any:
    """What `create_block_mask` gives. That holds the whole mask, so it gets a strip at a time."""
    (batch, heads), length = rule.mask_shape, rule.shape[1]
    rows = max(1, _ENTRIES_AT_ONCE // (batch * heads * length * _BLOCK)) * _BLOCK

    def strip(first: int) -> Any:
        def shifted(b: Any, h: Any, i: Any, j: Any) -> Any:
            return mask_mod(b, h, i + first, j)

        return create_block_mask(shifted, batch, heads, min(rows, length - first), length, device)

    strips = [strip(first) for first in range(0, length, rows)]
    fields = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
    joined = (torch.cat([getattr(x, field) for x in strips], dim=2) for field in fields)
    return BlockMask.from_kv_blocks(*joined, mask_mod=mask_mod, seq_lengths=(length, length))


def _like_ours(seed: int, rule: Rule) -> Any:
    """The numbers that our side gets, in FlexAttention's own layout of [B, N, S, H]."""
    array = normal(seed, rule.shape).block_until_ready()
    tensor = torch.from_dlpack(array).transpose(1, 2).contiguous()
    if tensor.is_cuda:
        torch.cuda.synchronize()  # JAX must not free the array before it has been copied.
    return tensor


def steps(rule: Rule, attention: Function) -> dict[str, Callable[[], list[Any]]]:
    """By mode, a function that gives the output and then any gradients."""
    assert rule.mask
    inputs = [_like_ours(seed, rule) for seed in range(3)]
    cotangent = _like_ours(COTANGENT_SEED, rule)

    def array() -> Any:
        return rule.array and torch.tensor(rule.array(), device=cotangent.device)

    blocks = block_mask(rule, rule.mask(array()), cotangent.device)
    moving = [x.detach().requires_grad_() for x in inputs]
    learned = [array().requires_grad_() for _ in range(2)] if rule.is_learned else []
    fixed_mod = rule.score and rule.score(torch, array(), array())
    moving_mod = rule.score(torch, *learned) if rule.score and learned else fixed_mod

    def forward() -> list[Any]:
        return [attention(*inputs, score_mod=fixed_mod, block_mask=blocks)]

    def train() -> list[Any]:
        output = attention(*moving, score_mod=moving_mod, block_mask=blocks)
        gradients = torch.autograd.grad(output, [*moving, *learned], cotangent)
        return [output, *gradients[:3], *([gradients[3] + gradients[4]] if learned else [])]

    return {"forward": forward, "train": train}


def samples(results: list[Any]) -> list[str]:
    ours = (x.detach().transpose(1, 2) if x.ndim == 4 else x for x in results)
    return [encode(sample(x).float().cpu().numpy()) for x in ours]


def _attempt(function: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {"value": function()}
    except Exception as error:
        return {"error": "".join(traceback.format_exception_only(error))}


def main(rule: str, *modes: str) -> None:
    # Libraries print too, so the answers get the real standard output to themselves.
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if not torch.cuda.is_available():
        print(json.dumps("no GPU"), file=channel)
        return
    # Without `fullgraph`, what fails to compile could silently run slowly, which would flatter us.
    functions = steps(BY_NAME[rule], torch.compile(flex_attention, dynamic=False, fullgraph=True))
    calls = {mode: TorchCall(functions[mode]) for mode in modes}

    def first_run(mode: str) -> list[str]:
        # A fault in timing shows here, where it spoils no other contender's race.
        calls[mode].kernel_us()
        return samples(calls[mode]())

    torch.cuda.empty_cache()  # Many workers share the GPU's memory.
    first = {mode: _attempt(functools.partial(first_run, mode)) for mode in modes}
    torch.cuda.empty_cache()
    print(json.dumps("compiled"), file=channel)
    for question, mode in map(json.loads, sys.stdin):
        answer = first[mode] if question == "samples" else _attempt(getattr(calls[mode], question))
        print(json.dumps(answer), file=channel)


if __name__ == "__main__":
    main(*sys.argv[1:])
