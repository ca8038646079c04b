"""A call's tensors as matrices, whose rows are independent of one another."""

from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.runtime.plan.record import Plan, Tensors


class Matrices(NamedTuple):
    x: Tensor  # [rows, C]
    mask: Tensor | None  # [rows]
    y: Tensor  # [rows, O]: the result, or in the backward pass its gradient
    dx: Tensor | None = None  # [rows, C], in the backward pass

    def sizes(self) -> dict[str, int]:
        """As the kernels name them. A step is the distance between rows."""
        mask_step = 0 if self.mask is None else self.mask.stride(0)
        return {"rows": len(self.x), "x_step": self.x.stride(0), "mask_step": mask_step, "y_step": self.y.stride(0)}


def as_matrices(plan: Plan, given: Tensors, y: Tensor, dx: Tensor | None = None) -> Matrices:
    """Copies only what has no view with contiguous, aligned rows."""
    plan.require(given["x"].dtype != torch.float64, "its kernels do not take float64")
    x, mask = _matrix(plan, given["x"]), given["mask"]
    if mask is not None:
        mask = plan.reshape(mask.expand(given["x"].shape[:-1]), (len(x),))
    return Matrices(x, mask, x if y is given["x"] else _matrix(plan, y), None if dx is None else dx.view(x.shape))


def _matrix(plan: Plan, tensor: Tensor) -> Tensor:
    matrix = plan.reshape(tensor, (-1, tensor.shape[-1]))
    is_aligned = matrix.data_ptr() % 16 == 0 and matrix.stride(0) % 16 == 0
    return (
        matrix if is_aligned and matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1] else plan.dense(matrix)
    )
