"""The check that CI makes of the attention kernels' machine code finds what it looks for."""

import runpy

import pytest
from support.paths import ROOT

SCRIPT = ROOT / ".ci" / "check_machine_code.py"
pytestmark = pytest.mark.skipif(not SCRIPT.exists(), reason=".ci/ is not beside tests/")

KERNEL = "_ZN9jax_fused6hopper10persistentINS0_7ForwardI6__halfLi64EEEEEvNT_3JobE"
LIGHT = "_ZN9jax_fused6hopper13light_forwardINS0_12LightForwardI6__halfLi64EEEEEvNS0_8LightJobE"
SERVING = "_ZN9jax_fused9run_blockINS_6hopper11ServingLoopI6__halfLi64EEEEEvNT_3JobE"
OTHER = "_ZN9jax_fused14finish_d_queryIfEEv"
PORTABLE = {
    "forward": "_ZN9jax_fused9run_blockINS_8portable8MainLoopINS_8HeadRowsIfEEEEEEvNT_3JobE",
    "backward": "_ZN9jax_fused9run_blockINS_8portable8BackwardIfLi128EEEEEvNT_4WorkE",
    "tangent": "_ZN9jax_fused9run_blockINS_8portable7TangentIfLi64EEEEEvNT_3JobE",
    "decode": "_ZN9jax_fused9run_blockINS_8portable10DecodeLoopIfLi128EEEEEvNT_4WorkE",
    "light decode": "_ZN9jax_fused9run_blockINS_8portable11LightDecodeI6__halfLi64EEEEEvNT_3JobE",
    "serving": "_ZN9jax_fused9run_blockINS_8portable8MainLoopINS_9GroupRowsIfEEEEEEvNT_3JobE",
    "short forward": "_ZN9jax_fused15short_sequences11main_kernelINS0_7ForwardIfLi16EEEEEvNT_3JobE",
    "short backward": "_ZN9jax_fused15short_sequences11main_kernelINS0_8BackwardIfEEEEvNT_3JobE",
}
BUILT = [(name, "sm_90a") for name in (KERNEL, LIGHT, SERVING)] + [
    (name, architecture)
    for architecture in ("sm_80", "sm_90")
    for name in (OTHER, *PORTABLE.values())
]
QUEUED = "HGMMA.64x128x16.F32 R24, gdesc[UR4], R24 ;\n"
AWAITED = "HGMMA.64x128x16.F32 R24, gdesc[UR4], R24, gsb0 ;\nWARPGROUP.DEPBAR.LE gsb0, 0x0 ;\n"


def usage(built=BUILT, spilling=None, stack=0, local=0):
    def entry(name, architecture):
        sizes = (stack, local) if (name, architecture) == spilling else (0, 0)
        resources = "REG:168 STACK:{} SHARED:1024 LOCAL:{} TEXTURE:0".format(*sizes)
        return f"Fatbin elf code:\narch = {architecture}\n Function {name}:\n  {resources}\n"

    return "".join(entry(*kernel) for kernel in built)


def faults(usage, changed=None):
    codes = dict.fromkeys((KERNEL, LIGHT, SERVING), QUEUED + AWAITED) | {OTHER: QUEUED}
    codes |= changed or {}
    listing = "".join(f".text.{name}:\n{code}" for name, code in codes.items())
    return runpy.run_path(str(SCRIPT))["faults"](usage, listing)


def test_other_kernels_may_spill():
    assert faults(usage(spilling=(OTHER, "sm_80"), stack=64)) == []


def test_a_softmax_that_spills_is_reported():
    kernel = "_ZN9jax_fused12_GLOBAL__N_17softmaxIfLb1EEEvNS_13SoftmaxParamsENS_7RowPlanE", "sm_90"
    (fault,) = faults(usage([*BUILT, kernel], spilling=kernel, stack=16))
    assert "spills on sm_90: 16 bytes" in fault


each_kernel_built = pytest.mark.parametrize("kernel", [x for x in BUILT if x[0] != OTHER])


@each_kernel_built
@pytest.mark.parametrize("memory", ["stack", "local"])
def test_a_spill_on_one_architecture_is_reported(memory, kernel):
    (fault,) = faults(usage(spilling=kernel, **{memory: 8}))
    assert "{} spills on {}: 8 bytes".format(*kernel) in fault


@each_kernel_built
def test_a_kernel_that_is_not_found_is_reported(kernel):
    (fault,) = faults(usage([x for x in BUILT if x != kernel]))
    kinds = {name: f"portable {kind} kernel for {kernel[1]}" for kind, name in PORTABLE.items()}
    kinds |= {KERNEL: "persistent", LIGHT: "light forward", SERVING: "Hopper serving"}
    assert f"has no {kinds[kernel[0]]}" in fault


def test_output_in_an_unknown_form_fails():
    assert len(faults("")) == 11


@pytest.mark.parametrize("code", [2 * AWAITED, ""], ids=["serialised", "no-products"])
@pytest.mark.parametrize("kernel", [KERNEL, SERVING], ids=["persistent", "serving"])
def test_products_that_do_not_overlap_are_reported(kernel, code):
    (fault,) = faults(usage(), {kernel: code})
    assert "overlap" in fault
