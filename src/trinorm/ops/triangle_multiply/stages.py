"""The stages of both passes, over any block of rows and columns, on the plan's back end.

    project            x -> a and b: norm, projections, gates and mask
    multiply           a, b -> t, and in the backward pass dt -> da or db
    finish             t -> y: norm, output gate and projection
    finish_backward    dy -> dt, and the output gate's part of dz, the gradient of the normalized input
    project_backward   da and db -> the rest of dz, and through the input norm dx

*Resident* kernels keep their maps in shared memory, and their maps' gradients in registers. Where those do not fit,
*streamed* ones read the maps from L2 for each tile, and store operands from which cuBLAS sums the gradients.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trinorm.blocks import product
from trinorm.blocks.pairs import is_aligned
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.planes import LENGTH_MULTIPLE, WIDEST_RECOMPUTED_GATE, planes_shape
from trinorm.runtime.plan.record import Plan, Tensors

_WIDEST = 1024
_HOPPER_RESIDENT_WIDTHS = ((64, 64), (64, 128), (128, 128))
# Of shared memory, for the portable kernels.
_RESIDENT_BYTES_PER_CHANNEL = 1280


def require_arithmetic(plan: Plan, options: Options, *dtypes: torch.dtype) -> None:
    plan.require(torch.float64 not in (options.dtype, *dtypes), "its kernels do not compute in float64")
    plan.require(plan.backend != "hopper" or options.arithmetic != "ieee", "its kernels need 16-bit or TF32 arithmetic")


def require_kernels(plan: Plan, x: Tensor, hidden: int, options: Options) -> None:
    require_arithmetic(plan, options, x.dtype)
    width = x.shape[-1]
    sizes = f"C = {width}, H = {hidden}"
    plan.require(max(width, hidden) <= _WIDEST, f"its kernels take widths up to {_WIDEST}, and {sizes}")
    if plan.backend == "hopper":
        plan.require(width % 64 == hidden % 64 == 0, f"its kernels need widths that are multiples of 64, and {sizes}")
        plan.require(is_aligned(x), "x's rows do not start at multiples of 16 bytes")


def new_planes(plan: Plan, packed: Packed, channels: int, x: Tensor, multiple: int = LENGTH_MULTIPLE) -> Tensor:
    return plan.new(planes_shape(channels, x.shape, multiple), packed.options.dtype)


def new_gates(plan: Plan, packed: Packed, x: Tensor, multiple: int = LENGTH_MULTIPLE) -> Tensor | None:
    """Planes for the output gate, where `project` stores it for `finish`."""
    if plan.backend != "hopper":
        return None
    # The first stage is bound by its products, and the streamed last stage has time for one more.
    streams = x.dtype == packed.options.dtype and not packed.options.gate_before
    widest = 256 if streams else WIDEST_RECOMPUTED_GATE
    return new_planes(plan, packed, packed.gate_width, x, multiple) if packed.width > widest else None


def project(
    plan: Plan, packed: Packed, x: Tensor, mask: Tensor | None, planes: Tensor, gates: Tensor | None, side: str
) -> None:
    """Write `a` ("left"), `b` ("right") or `a` then `b` ("both") to `planes`, with zeros in the padding."""
    _kernel(plan.backend, "project", _is_forward_resident(plan, packed))(plan, packed, x, mask, planes, gates, side)


def multiply(plan: Plan, options: Options, left: Tensor, right: Tensor, out: Tensor, factor: float = 1.0) -> None:
    """For planes of any group of channels."""
    left, right = (plan.reshape(planes, (-1, *planes.shape[2:])) for planes in (left, right))
    product.multiply(plan, left, right, out.view(-1, *out.shape[2:]), options.arithmetic, factor)


def finish(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    t: Tensor,
    gates: Tensor | None,
    scale: Tensor | None,
    y: Tensor,
    factor: float,
    spends_t: bool = False,
) -> None:
    """`t` was multiplied by `factor`, and `y` may be `x`.

    With `spends_t`, it must directly follow the product that filled all of `t`, and leaves `t` undefined.
    """
    if plan.backend == "hopper" and gates is not None:
        kernel = _kernel("hopper", "finish_wide")
    else:
        kernel = _kernel(plan.backend, "finish", _is_forward_resident(plan, packed))
    kernel(plan, packed, x, t, gates, scale, y, factor, spends_t)


def finish_backward(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    t: Tensor,
    dy: Tensor,
    scale: Tensor | None,
    dt: Tensor,
    dz: Tensor,
    factor: float,
    totals: Tensors,
) -> None:
    """Write `dz`, `dt` with zeros in its padding, and its weights' gradients among `totals`.

    `t` was multiplied by `factor`, and `dt` is the gradient of the sum before that.
    """
    # Models put the gate after the output projection, so only that form has fused kernels.
    backend, is_resident = _backward_form(plan, packed, x, fuses=not packed.options.gate_before)
    _kernel(backend, "finish_backward", is_resident)(plan, packed, x, t, dy, scale, dt, dz, factor, totals)


def project_backward(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    mask: Tensor | None,
    gradient_of: Callable[[str], Tensor],
    dz: Tensor,
    residual: Tensor | None,
    dx: Tensor,
    totals: Tensors,
) -> None:
    """Write x's gradient plus `residual` to the dense `dx`. That may be `dz`, which is used up.

    `gradient_of` plans a side's gradient and returns its planes. It is called as late as possible, to save memory.
    """
    backend, is_resident = _backward_form(plan, packed, x, fuses=True)
    _kernel(backend, "project_backward", is_resident)(plan, packed, x, mask, gradient_of, dz, residual, dx, totals)


def _is_forward_resident(plan: Plan, packed: Packed) -> bool:
    return max(packed.width, packed.hidden) <= 128 and (plan.backend != "hopper" or packed.options.dtype.itemsize == 2)


def _backward_form(plan: Plan, packed: Packed, x: Tensor, *, fuses: bool) -> tuple[str, bool]:
    """The back end of a stage's kernels, and whether they are resident."""
    options, (width, hidden, _), facts = packed.options, packed.padded, plan.facts
    if not fuses or options.dtype.itemsize != 2:
        return "triton", False
    if plan.backend == "hopper" and (width, hidden) in _HOPPER_RESIDENT_WIDTHS:
        return "hopper", True
    if plan.backend == "hopper" and width == hidden == 256 and x.dtype == options.dtype == options.out_dtype:
        return "hopper", False
    widest = 0 if facts.is_amd else min(128, facts.shared_memory // _RESIDENT_BYTES_PER_CHANNEL)
    return "triton", width == hidden <= widest


def _kernel(backend: str, stage: str, is_resident: bool = True) -> Any:
    module = f"trinorm.ops.triangle_multiply.{backend}.{stage}{'' if is_resident else '_streamed'}"
    return importlib.import_module(module).launch
