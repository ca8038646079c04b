"""Records the stages into a plan, on its back end."""

import torch
from torch import Tensor

from trinorm.blocks import product
from trinorm.blocks.pairs import is_aligned
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.planes import LENGTH_MULTIPLE, planes_shape
from trinorm.ops.triangle_multiply.stages import (
    Finish,
    FinishBackward,
    Project,
    ProjectBackward,
    Variants,
    launch_first,
)
from trinorm.ops.triangle_multiply.triton.variants import PORTABLE
from trinorm.runtime.plan.record import Plan

_WIDEST = 1024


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
    is_stored = _variants(plan).stores_gate(packed, x.dtype)
    return new_planes(plan, packed, packed.gate_width, x, multiple) if is_stored else None


def project(plan: Plan, stage: Project) -> None:
    launch_first(plan, _variants(plan).project, stage)


def multiply(plan: Plan, options: Options, left: Tensor, right: Tensor, out: Tensor, factor: float = 1.0) -> None:
    """For planes of any group of channels."""
    left, right = (plan.reshape(planes, (-1, *planes.shape[2:])) for planes in (left, right))
    product.multiply(plan, left, right, out.view(-1, *out.shape[2:]), options.arithmetic, factor)


def finish(plan: Plan, stage: Finish) -> None:
    launch_first(plan, _variants(plan).finish, stage)


def finish_backward(plan: Plan, stage: FinishBackward) -> None:
    launch_first(plan, _variants(plan).finish_backward, stage)


def project_backward(plan: Plan, stage: ProjectBackward) -> None:
    launch_first(plan, _variants(plan).project_backward, stage)


def _variants(plan: Plan) -> Variants:
    if plan.backend != "hopper":
        return PORTABLE
    # Triton has had Gluon only since 3.6.
    from trinorm.ops.triangle_multiply.hopper.variants import HOPPER

    return HOPPER
