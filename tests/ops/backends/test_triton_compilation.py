"""The kernels compile ahead of time for each generation of GPU, without a GPU."""

import pytest
import torch

from ...support.dependencies import require_library

triton = require_library("triton")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "is_anchored"),
    [
        (75, torch.float32, True),
        (75, torch.float16, False),
        (80, torch.float32, False),
        (86, torch.bfloat16, True),
        (90, torch.bfloat16, True),
        (100, torch.bfloat16, True),
        (120, torch.float16, False),
    ],
)
def test_attention_kernels_compile(capability, dtype, is_anchored):
    from triton.backends.compiler import GPUTarget

    from detr_plugins.ops.backends import triton_kernels
    from detr_plugins.ops.backends.triton import TILE_CONFIGS, choose_kernel_config

    value_type = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}[dtype]
    types = dict.fromkeys(("value", "output", "grad"), value_type)
    types |= dict.fromkeys(
        ("locations", "weights", "grad_locations", "grad_weights"),
        value_type if is_anchored else "*fp32",
    )
    types |= {"grad_value": "*fp32", "anchors": "*fp32", "shapes": "*i64", "starts": "*i64"}
    types |= {"token_count": "i32", "query_count": "i32", "C": "constexpr"}
    for name in TILE_CONFIGS:
        kernel = getattr(triton_kernels, name)
        constants, num_warps = choose_kernel_config(
            name, 8, 32, 4, 4, is_anchored, True, capability >= 80
        )
        source = triton.compiler.ASTSource(
            kernel, {argument: types[argument] for argument in kernel.arg_names}, {"C": constants}
        )
        compiled = triton.compile(
            source,
            GPUTarget("cuda", capability, 32),
            {"num_warps": num_warps, "num_stages": 1, "enable_fp_fusion": True},
        )
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= 64 * 1024  # The least shared memory of these GPUs.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "slot_count", "query_count"),
    [
        (75, 100, 300),
        (80, 16, 900),
        (86, 32, 22_000),
        (90, 800, 300),
        (100, 64, 300),
        (120, 100, 3000),
    ],
)
def test_assignment_kernel_compiles(capability, slot_count, query_count):
    from triton.backends.compiler import GPUTarget

    from detr_plugins.ops.backends import triton_assignment

    kernel = triton_assignment.solve_assignment_kernel
    constants = triton_assignment.choose_launch_options(slot_count, query_count)
    options = {"num_warps": constants.pop("num_warps")}
    types = dict(
        zip(kernel.arg_names, ["*fp32", "*i64", "*i8", "*i64", *["i32"] * 3], strict=False)
    )
    source = triton.compiler.ASTSource(
        kernel, types | dict.fromkeys(constants, "constexpr"), constants
    )
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert compiled.asm["cubin"]
    # A non-coherent load would miss the kernel's own stores.
    assert "ld.global.nc.b8" not in compiled.asm["ptx"]
