"""Fails if attention or the softmax spills registers, or a Hopper kernel serialises its products.

Either leaves the results right and the kernel slow, so no test of values would notice.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# How each kind's mangled names start.
HOPPER = {
    "persistent": "_ZN9jax_fused6hopper10persistentI",
    "light forward": "_ZN9jax_fused6hopper13light_forwardI",
    "Hopper serving": "_ZN9jax_fused9run_blockINS_6hopper11ServingLoopI",
}
PORTABLE = {
    "forward": "_ZN9jax_fused9run_blockINS_8portable8MainLoopINS_8HeadRowsI",
    "backward": "_ZN9jax_fused9run_blockINS_8portable8BackwardI",
    "tangent": "_ZN9jax_fused9run_blockINS_8portable7TangentI",
    "decode": "_ZN9jax_fused9run_blockINS_8portable10DecodeLoopI",
    "light decode": "_ZN9jax_fused9run_blockINS_8portable11LightDecodeI",
    "serving": "_ZN9jax_fused9run_blockINS_8portable8MainLoopINS_9GroupRowsI",
    "short forward": "_ZN9jax_fused15short_sequences11main_kernelINS0_7ForwardI",
    "short backward": "_ZN9jax_fused15short_sequences11main_kernelINS0_8BackwardI",
}
# Their namespace has no name, so they are known by a parameter.
SOFTMAX = "7RowPlanE"
_ON_HOPPER = tuple(HOPPER.values())


class Kernel(NamedTuple):
    name: str
    architecture: str
    local_bytes: int  # of stack and local memory


def _program(name: str) -> Path:
    files = importlib.metadata.files(f"nvidia-cuda-{name}") or ()
    return next(Path(file.locate()) for file in files if file.name == name)


def _run(name: str, *arguments: str | Path, folder: str | None = None) -> str:
    result = subprocess.run(
        [_program(name), *arguments], cwd=folder, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def hopper_listing(module: Path) -> str:
    """Without its analysis of the data flow, this takes a quarter of `cuobjdump -sass`'s time."""
    with tempfile.TemporaryDirectory() as folder:
        _run("cuobjdump", "-xelf", "sm_90a", module.resolve(), folder=folder)
        cubins = sorted(Path(folder).iterdir())
        return "".join(_run("nvdisasm", "--print-code", "--no-dataflow", own) for own in cubins)


def all_kernels(usage: str) -> list[Kernel]:
    """From the output of `cuobjdump -res-usage`, which lists a name once for each architecture."""
    parts = re.split(r"^arch = (\w+)$", usage, flags=re.MULTILINE)
    entry = r"Function (\w+):\s+REG:\d+ STACK:(\d+) .*LOCAL:(\d+)"
    return [
        Kernel(name, architecture, int(stack) + int(local))
        for architecture, text in zip(parts[1::2], parts[2::2], strict=True)
        for name, stack, local in re.findall(entry, text)
    ]


def attention_kernels(usage: str) -> list[Kernel]:
    prefixes = (*_ON_HOPPER, *PORTABLE.values())
    return [x for x in all_kernels(usage) if x.name.startswith(prefixes) or SOFTMAX in x.name]


def absences(kernels: list[Kernel]) -> list[str]:
    """A kernel that was renamed would otherwise pass unseen."""
    found = [
        f"the module has no {kind} kernel"
        for kind, prefix in HOPPER.items()
        if not any(kernel.name.startswith(prefix) for kernel in kernels)
    ]
    # Only the Hopper kernels are built for sm_90a.
    for architecture in sorted({x.architecture for x in kernels} - {"sm_90a"}) or ["any GPU"]:
        names = [kernel.name for kernel in kernels if kernel.architecture == architecture]
        for kind, prefix in PORTABLE.items():
            if not any(name.startswith(prefix) for name in names):
                found.append(f"the module has no portable {kind} kernel for {architecture}")
    return found


def is_serialised(code: str) -> bool:
    """Only the last product of a group signals `gsb0`. When ptxas serialises them, all do."""
    return all("gsb0" in product for product in re.findall(r"\bHGMMA[^;]*;", code))


def faults(usage: str, listing: str) -> list[str]:
    parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
    code = dict(zip(parts[1::2], parts[2::2], strict=True))
    found = absences(all_kernels(usage))
    for name, architecture, size in attention_kernels(usage):
        if size:
            found.append(f"{name} spills on {architecture}: {size} bytes of stack or local memory")
        if name.startswith(_ON_HOPPER) and is_serialised(code.get(name, "")):
            found.append(f"{name} has no wgmma instructions that overlap")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path, help="the built extension, jax_fused/_ffi*.so")
    module = parser.parse_args().module
    usage = _run("cuobjdump", "-res-usage", module)
    kernels = attention_kernels(usage)
    has_hopper = any(kernel.architecture == "sm_90a" for kernel in kernels)
    found = faults(usage, hopper_listing(module) if has_hopper else "")
    print("\n".join(found) or f"{len(kernels)} kernels: no spill, no serialised wgmma")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
