"""The stages of both passes, over any block of rows and columns, on the plan's back end.

    project            x -> a and b: norm, projections, gates and mask
    multiply           a, b -> t, and in the backward pass dt -> da or db
    finish             t -> y: norm, output gate and projection
    finish_backward    dy -> dt, and the output gate's part of dz, the gradient of the normalized input
    project_backward   da or db -> more of dz; the second call takes dz through the input norm to dx

Taking one side at a time lets `da` and `db` share a buffer, and lets a side's weight gradients fit in registers.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from trinorm.blocks import product
from trinorm.blocks.pairs import is_aligned
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.planes import planes_shape
from trinorm.runtime.plans import Plan, Tensors

_WIDEST = 1024
# Those at which registers hold the weights' gradients.
_HOPPER_BACKWARD_WIDTHS = ((64, 64), (64, 128), (128, 128))
# Of shared memory, for the portable kernels that do the same.
_RESIDENT_BYTES = 160 << 10


def require_arithmetic(plan: Plan, options: Options, *dtypes: torch.dtype) -> None:
    plan.require(torch.float64 not in (options.dtype, *dtypes), "its kernels do not compute in float64")
    plan.require(
        plan.backend != "hopper" or options.dtype.itemsize == 2, "its kernels need bfloat16 or float16 arithmetic"
    )


def require_kernels(plan: Plan, x: Tensor, hidden: int, options: Options) -> None:
    require_arithmetic(plan, options, x.dtype)
    width = x.shape[-1]
    sizes = f"C = {width}, H = {hidden}"
    plan.require(max(width, hidden) <= _WIDEST, f"its kernels take widths up to {_WIDEST}, and {sizes}")
    if plan.backend == "hopper":
        plan.require(width % 64 == hidden % 64 == 0, f"its kernels need widths that are multiples of 64, and {sizes}")
        plan.require(is_aligned(x), "x's rows do not start at multiples of 16 bytes")


def new_planes(plan: Plan, packed: Packed, channels: int, x: Tensor) -> Tensor:
    return plan.new(planes_shape(channels, x.shape), packed.options.dtype)


def new_gates(plan: Plan, packed: Packed, x: Tensor) -> Tensor | None:
    """Planes for the output gate, where `project` stores it for `finish`."""
    return new_planes(plan, packed, packed.gate_width, x) if packed.stores_gate else None


def project(
    plan: Plan, packed: Packed, x: Tensor, mask: Tensor | None, planes: Tensor, gates: Tensor | None, side: str
) -> None:
    """Write `a` ("left"), `b` ("right") or `a` then `b` ("both") to `planes`, with zeros in the padding."""
    _forward_kernel(plan, packed, "project")(plan, packed, x, mask, planes, gates, side)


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
    _forward_kernel(plan, packed, "finish")(plan, packed, x, t, gates, scale, y, factor, spends_t)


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
    _backward_kernel(plan, packed, "finish_backward")(plan, packed, x, t, dy, scale, dt, dz, factor, totals)


def project_backward(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    mask: Tensor | None,
    planes: Tensor,
    side: str,
    dz: Tensor,
    totals: Tensors,
    dx: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    """Add to `dz` what comes from one side's gradient, `planes`.

    For the second side, pass a dense `dx`, which may be `dz`. It gets x's gradient plus `residual`, `dz` is used up,
    and the totals include the input norm's.
    """
    totals = {name: total for name, total in totals.items() if dx is not None or not name.startswith("norm_in")}
    kernel = _backward_kernel(plan, packed, "project_backward")
    kernel(plan, packed, x, mask, planes, side, dz, residual, dx, totals)


def _backward_kernel(plan: Plan, packed: Packed, stage: str) -> Any:
    # Models put the gate after the output projection, and only that form's finish is one kernel.
    is_usual = stage != "finish_backward" or not packed.options.gate_before
    if is_usual and plan.backend == "hopper" and (packed.width, packed.hidden) in _HOPPER_BACKWARD_WIDTHS:
        return _kernel("hopper", stage)
    is_narrow = packed.padded[0] == packed.padded[1] <= 128 and packed.options.dtype.itemsize == 2
    if is_usual and is_narrow and plan.facts.shared_memory >= _RESIDENT_BYTES and not plan.facts.is_amd:
        return _kernel("triton", stage)
    return getattr(importlib.import_module("trinorm.ops.triangle_multiply.triton.streamed.stages"), stage)


def _forward_kernel(plan: Plan, packed: Packed, stage: str) -> Any:
    return _kernel(plan.backend, f"{stage}_wide" if plan.backend == "hopper" and packed.stores_gate else stage)


def _kernel(backend: str, name: str) -> Any:
    return importlib.import_module(f"trinorm.ops.triangle_multiply.{backend}.{name}").launch
