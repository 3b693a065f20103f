"""Times the portable kernel against FlashAttention-2, which is PyTorch's flash backend.

Needs PyTorch with CUDA. Exits with 1 if a target is missed.
"""

import argparse
import os
import sys
from typing import Any

import jax
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.attention import fused
from benchmarks.case import USUAL, normal, training
from benchmarks.compare import agree
from benchmarks.timing import Call, race
from benchmarks.torch_call import TorchCall

MIN_SPEEDUP = 0.9


def _compare(mode: str, is_causal: bool) -> bool:
    _, *inputs = arrays = [normal(seed, USUAL) for seed in range(4)]
    d_output, *theirs = (torch.from_dlpack(x).transpose(1, 2) for x in arrays)

    def attend(*inputs: jax.Array) -> Any:
        return fused(*inputs, is_causal=is_causal)

    def flash() -> Any:
        moving = [x.detach().requires_grad_(mode == "train") for x in theirs]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            output = torch.nn.functional.scaled_dot_product_attention(*moving, is_causal=is_causal)
        return (
            (output, *torch.autograd.grad(output, moving, d_output))
            if mode == "train"
            else [output]
        )

    step, arguments = (training(attend, 3), arrays) if mode == "train" else (attend, inputs)
    calls = {
        "ours": Call(jax.jit(step).lower(*arguments).compile(), arguments),
        "flash": TorchCall(flash),
    }
    expected = [
        jax.numpy.from_dlpack(x.detach().transpose(1, 2).contiguous()) for x in calls["flash"]()
    ]
    agrees = agree(calls["ours"](), expected, 0.1)
    ours, peer = (timing.kernel_us for timing in race(calls).values())
    is_met = agrees and (is_causal or peer / ours >= MIN_SPEEDUP)
    verdict = "WRONG RESULT" if not agrees else "" if is_causal else "met" if is_met else "MISSED"
    name = f"{list(USUAL)}{' causal' * is_causal}, {mode}"
    print(f"| {name} | {ours:.0f} | {peer:.0f} | {peer / ours:.2f}x | {verdict} |", flush=True)
    return is_met


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.portable", description=__doc__).parse_args()
    os.environ["JAX_FUSED_KERNEL"] = "portable"
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}\n")
    print("| case | ours, µs | FlashAttention-2, µs | speed-up | target |\n" + "| --- " * 5 + "|")
    met = [_compare(mode, causal) for causal in (False, True) for mode in ("forward", "train")]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
