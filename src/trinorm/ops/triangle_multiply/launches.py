"""Turns shapes and a configuration into launches of the portable kernels."""

from typing import Any

from torch import Tensor

from trinorm.ops.triangle_multiply.configs import MultiplyConfig, TileConfig
from trinorm.ops.triangle_multiply.packing import packed_shapes, padded_widths
from trinorm.ops.triangle_multiply.spec import Spec
from trinorm.ops.triangle_multiply.triton.finish import finish_kernel
from trinorm.ops.triangle_multiply.triton.multiply import multiply_kernel
from trinorm.ops.triangle_multiply.triton.pack import PARTS, pack_kernel
from trinorm.ops.triangle_multiply.triton.project import project_kernel
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.launch import Launch
from trinorm.runtime.sizes import ceil_div

# The first side that `project` writes, and how many.
SIDES = {"left": (0, 1), "right": (1, 1), "both": (0, 2)}


def dot_precision(spec: Spec, facts: DeviceFacts) -> str:
    """Triton's name for the arithmetic of fp32 operands. Three TF32 products are as exact as one in fp32."""
    if spec.dtype.itemsize == 2 or not facts.capability:
        return "ieee"
    return "tf32" if spec.arithmetic == "tf32" else "tf32x3"


def named_strides(name: str, tensor: Tensor | None) -> dict[str, int]:
    strides = (0, 0, 0) if tensor is None else tensor.stride()
    return {f"{name}_{axis}": stride for axis, stride in zip(("batch", "row", "column"), strides, strict=False)}


def pack(spec: Spec, facts: DeviceFacts) -> Launch:
    width, hidden, gate = padded_widths(spec)
    # The interpreter pays for each program, and a GPU for the longest one.
    block_rows = 8 if facts.is_gpu else 64
    return Launch(
        pack_kernel,
        (max(width, hidden) // block_rows, PARTS),
        facts,
        C=spec.width,
        H=spec.hidden,
        G=spec.gate_width,
        PADDED_C=width,
        PADDED_H=hidden,
        PADDED_G=gate,
        HALVES=packed_shapes(spec)[2][1],
        PRECISION=dot_precision(spec, facts),
        RELEASE_NEXT=facts.capability >= 90,
        BLOCK_ROWS=block_rows,
    )


def stage_settings(spec: Spec, facts: DeviceFacts, config: TileConfig, x: Tensor, planes: Tensor) -> dict[str, Any]:
    width, hidden, _ = padded_widths(spec)
    return {
        "rows": x.shape[1],
        "columns": x.shape[2],
        "padded_rows": planes.shape[2],
        "padded_columns": planes.shape[3],
        "plane_size": planes.stride(0),
        **named_strides("x", x),
        "eps": spec.eps,
        "C": spec.width,
        "H": spec.hidden,
        "PADDED_C": width,
        "PADDED_H": hidden,
        "HAS_BIAS": spec.has_bias,
        "PRECISION": dot_precision(spec, facts),
        "FAST_SIGMOID": facts.capability > 0 and spec.dtype.itemsize == 2,
        "BLOCK_PAIRS": config.pairs,
        "BLOCK_OUT": config.channels,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }


def project(
    spec: Spec,
    facts: DeviceFacts,
    config: TileConfig,
    x: Tensor,
    mask: Tensor | None,
    planes: Tensor,
    gates: Tensor | None,
    side: str,
) -> Launch:
    _, batch, rows, columns = planes.shape
    return Launch(
        project_kernel,
        (batch * rows * ceil_div(columns, config.pairs),),
        facts,
        **stage_settings(spec, facts, config, x, planes),
        **named_strides("mask", mask),
        G=spec.gate_width,
        FIRST_SIDE=SIDES[side][0],
        SIDES=SIDES[side][1],
    )


def finish(
    spec: Spec,
    facts: DeviceFacts,
    config: TileConfig,
    x: Tensor,
    t: Tensor,
    y: Tensor,
    scale: float,
    keep_t: bool = True,
) -> Launch:
    batch, rows, columns, _ = x.shape
    return Launch(
        finish_kernel,
        (batch * rows * ceil_div(columns, config.pairs),),
        facts,
        **stage_settings(spec, facts, config, x, t),
        **named_strides("y", y),
        t_eps=spec.eps * scale**2,
        GATE_BEFORE=spec.gate_before,
        ADD_INPUT=spec.add_input,
    )


def multiply(
    spec: Spec, facts: DeviceFacts, config: MultiplyConfig, left: Tensor, right: Tensor, out: Tensor, scale: float
) -> Launch:
    batch, rows, columns = out.shape
    return Launch(
        multiply_kernel,
        (batch * ceil_div(rows, config.rows) * ceil_div(columns, config.columns),),
        facts,
        rows=rows,
        columns=columns,
        depth=left.shape[2],
        **named_strides("left", left),
        **named_strides("right", right),
        **named_strides("out", out),
        scale=scale,
        PRECISION=dot_precision(spec, facts),
        BLOCK_ROWS=config.rows,
        BLOCK_COLUMNS=config.columns,
        BLOCK_DEPTH=config.depth,
        num_warps=config.warps,
        num_stages=config.stages,
    )
