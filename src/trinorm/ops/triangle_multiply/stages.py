"""The stages of both passes, over any block of rows and columns: what each is given, and how its kernels are chosen.

    Project            x -> a and b: norm, projections, gates and mask
    multiply           a, b -> t, and in the backward pass dt -> da or db
    Finish             t -> y: norm, output gate and projection
    FinishBackward     dy -> dt, and the output gate's part of dz, the gradient of the normalized input
    ProjectBackward    da and db -> the rest of dz, and through the input norm dx

Each back end's `variants.py` has an ordered table for each stage. *Resident* kernels keep their maps in shared memory,
and their maps' gradients in registers. Where those do not fit, *streamed* ones read the maps from L2 for each tile, and
store operands from which cuBLAS sums the gradients.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.runtime.arithmetic import dtype_name
from trinorm.runtime.backend import CannotServe
from trinorm.runtime.plan.record import Plan, Tensors


class Project(NamedTuple):
    packed: Packed
    x: Tensor
    mask: Tensor | None
    planes: Tensor  # written, with zeros in the padding
    gates: Tensor | None  # planes for the output gate, where it is stored for `Finish`
    side: str  # "left" for a, "right" for b, or "both" for a and then b


class Finish(NamedTuple):
    packed: Packed
    x: Tensor
    t: Tensor
    gates: Tensor | None
    scale: Tensor | None
    y: Tensor  # written, and may be x
    factor: float  # by which t was multiplied
    spends_t: bool = False  # if so, this directly follows the product that filled all of t, and leaves t undefined


class FinishBackward(NamedTuple):
    packed: Packed
    x: Tensor
    t: Tensor
    dy: Tensor
    scale: Tensor | None
    dt: Tensor  # written, with zeros in the padding: the gradient of the sum before `factor`
    dz: Tensor  # written
    factor: float
    totals: Tensors  # the weights' gradients that are wanted. It writes its own among them


class ProjectBackward(NamedTuple):
    packed: Packed
    x: Tensor
    mask: Tensor | None
    gradient_of: Callable[[str], Tensor]  # plans a side's gradient. It is called as late as possible, to save memory
    dz: Tensor  # used up
    residual: Tensor | None
    dx: Tensor  # written with x's gradient plus `residual`. It is dense, and may be dz
    totals: Tensors


Stage = TypeVar("Stage", Project, Finish, FinishBackward, ProjectBackward)
# Whether a variant serves, and what launches it.
Table = Sequence[tuple[Callable[[Plan, Stage], bool], Callable[[Plan, Stage], None]]]


class Variants(NamedTuple):
    project: Table[Project]
    finish: Table[Finish]
    finish_backward: Table[FinishBackward]
    project_backward: Table[ProjectBackward]
    stores_gate: Callable[[Packed, torch.dtype], bool]  # for x of this dtype


def launch_first(plan: Plan, table: Table[Stage], stage: Stage) -> None:
    for serves, launch in table:
        if serves(plan, stage):
            return launch(plan, stage)
    packed = stage.packed
    raise CannotServe(
        f"it has no kernel for C = {packed.width}, H = {packed.hidden} "
        f"with x in {dtype_name(stage.x.dtype)} and products in {packed.options.arithmetic}"
    )


def always(plan: Plan, stage: object) -> bool:
    return True
