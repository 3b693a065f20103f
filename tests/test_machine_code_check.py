"""The check that CI makes of the Hopper kernels' machine code finds what it looks for."""

import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / ".ci" / "check_machine_code.py"
pytestmark = pytest.mark.skipif(not SCRIPT.exists(), reason=".ci/ is not beside tests/")

KERNEL = "_ZN9jax_fused10persistentINS_7ForwardI6__halfLi64EEEEEvNT_3JobE"
OTHER = "_ZN9jax_fused14finish_d_queryIfEEv"
QUEUED = "HGMMA.64x128x16.F32 R24, gdesc[UR4], R24 ;\n"
AWAITED = "HGMMA.64x128x16.F32 R24, gdesc[UR4], R24, gsb0 ;\nWARPGROUP.DEPBAR.LE gsb0, 0x0 ;\n"


def usage(name, stack=0, local=0):
    return f" Function {name}:\n  REG:168 STACK:{stack} SHARED:1024 LOCAL:{local} TEXTURE:0\n"


def faults(usage, code=QUEUED + AWAITED):
    listing = f"Function : {KERNEL}\n{code}Function : {OTHER}\n{QUEUED}"
    return runpy.run_path(str(SCRIPT))["faults"](usage, listing)


def test_only_the_persistent_kernels_count():
    assert faults(usage(KERNEL) + usage(OTHER, stack=64)) == []


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ((usage(KERNEL, stack=8),), "spills"),
        ((usage(KERNEL, local=8),), "spills"),
        ((usage(OTHER),), "no persistent kernel"),
        ((usage(KERNEL), 2 * AWAITED), "overlap"),
        ((usage(KERNEL), ""), "overlap"),
    ],
    ids=["stack", "local", "no-kernel", "serialised", "no-products"],
)
def test_each_fault_is_reported(arguments, fragment):
    (fault,) = faults(*arguments)
    assert fragment in fault
