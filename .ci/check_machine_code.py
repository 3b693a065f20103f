"""Fails if a persistent Hopper kernel spills registers, or runs its products one at a time.

Either leaves the results right and the kernel slow, so no test of values would notice.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

KERNEL = r"_ZN9jax_fused10persistentI\w+"


def _program(name: str) -> Path:
    files = importlib.metadata.files(f"nvidia-cuda-{name}") or ()
    return next(Path(file.locate()) for file in files if file.name == name)


def _dump(module: Path, *options: str) -> str:
    command = [str(_program("cuobjdump")), *options, str(module)]
    environment = {"NVDISASM_PATH": str(_program("nvdisasm").parent)}
    # It warns of every function in every file that lacks it.
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def local_bytes(usage: str) -> dict[str, int]:
    """Each kernel's stack and local memory, from the output of `cuobjdump -res-usage`."""
    found = re.findall(rf"Function ({KERNEL}):\s+REG:\d+ STACK:(\d+) .*LOCAL:(\d+)", usage)
    return {name: int(stack) + int(local) for name, stack, local in found}


def is_serialised(code: str) -> bool:
    """Only the last product of a group signals `gsb0`. When ptxas serialises them, all do."""
    return all("gsb0" in product for product in re.findall(r"\bHGMMA[^;]*;", code))


def faults(usage: str, listing: str) -> list[str]:
    kernels = local_bytes(usage)
    code = dict(re.findall(r"Function : (\w+)(.*?)(?=Function : |\Z)", listing, re.DOTALL))
    found = [] if kernels else ["the module has no persistent kernel"]
    for name, size in kernels.items():
        if size:
            found.append(f"{name} spills: it has {size} bytes of stack or local memory")
        if is_serialised(code.get(name, "")):
            found.append(f"{name} has no wgmma instructions that overlap")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path, help="the built extension, jax_fused/_ffi*.so")
    module = parser.parse_args().module
    usage = _dump(module, "-res-usage")
    names = ",".join(local_bytes(usage))
    found = faults(usage, _dump(module, "-sass", "-fun", names) if names else "")
    print("\n".join(found) or f"{len(local_bytes(usage))} kernels: no spill, no serialised wgmma")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
