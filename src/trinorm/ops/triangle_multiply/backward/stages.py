"""The stages of the backward pass, over any block of rows and columns. Tensors are as in the forward stages.

    finish     dy -> dt, and the output gate's part of dz (the gradient of the normalized input)
    contract   dt -> da or db, for any group of channels
    project    da or db -> more of dz; the second call takes dz through the input norm to dx

Taking one side at a time lets `da` and `db` share a buffer, and lets a side's weight gradients fit in registers.
`finish` and `project` return the block's sums for their weights, added in fp32 and then rounded to `dtype`; or
nothing with `summing=False`.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.backward.sums import Sums, finish_layout, project_layout
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.spec import Spec
from trinorm.ops.triangle_multiply.stages import Stages, layout
from trinorm.ops.triangle_multiply.tunables import BACKWARD, stage_key
from trinorm.runtime.allocate import empty
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plans import PlanCache

_runners: PlanCache[Callable[..., Sums]] = PlanCache()


class BackwardStages:
    """One back end's kernels for one `Spec` on one device. `forward` has `pack`, `new_planes` and the products."""

    def __init__(self, backend: str, spec: Spec, facts: DeviceFacts) -> None:
        self.backend, self.spec, self.facts = backend, spec, facts
        self.forward = Stages(backend, spec, facts)
        self._portable = importlib.import_module("trinorm.ops.triangle_multiply.backward.launches")
        if backend == "hopper":
            self._hopper = importlib.import_module("trinorm.ops.triangle_multiply.backward.hopper_launches")

    def new_dz(self, x: Tensor) -> Tensor:
        return empty(x.shape, self.spec.dtype, x.device)

    def finish(
        self,
        x: Tensor,
        t: Tensor,
        dy: Tensor,
        packed: Packed,
        dt: Tensor,
        dz: Tensor,
        scale: float,
        summing: bool,
        dtype: torch.dtype = torch.float32,
    ) -> Sums:
        """Write `dz`, and `dt` with zeros in its padding. `t` was scaled by `scale`; `dt` is the unscaled sum's."""
        dy = readable(dy)
        key = (self, scale, summing, dtype, x.shape, layout(x), layout(dy), t.shape)
        run = _runners.get(key)
        if run is None:
            # Models put the gate after the output projection, and only that form has a Hopper kernel.
            plan = self._planner("finish", x, t, portable=self.spec.gate_before)
            run = _runners.keep(key, plan(x, t, dy, scale, finish_layout(self.spec, summing, dtype)))
        return run(x, t, dy, packed, dt, dz)

    def contract(self, dt: Tensor, other: Tensor, out: Tensor, side: str, incoming: bool) -> None:
        """`out = da` from `other = b` for the "left" side, or `out = db` from `other = a` for the "right"."""
        if incoming:
            self.forward.multiply_planes(other, False, dt, side == "left", out)
        else:
            self.forward.multiply_planes(dt, side == "right", other, False, out)

    def project(
        self,
        x: Tensor,
        mask: Tensor | None,
        planes: Tensor,
        packed: Packed,
        side: str,
        dz: Tensor,
        summing: bool,
        dx: Tensor | None = None,
        residual: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Sums:
        """Add to `dz` what comes from one side's gradient, `planes`. The sides may come in either order.

        For the second, pass a dense `dx`, which may be `dz`. It gets x's gradient plus `residual`, `dz` is used up,
        and the sums include the input norm's.
        """
        residual = None if residual is None else readable(residual)
        key = (self, side, summing, dtype, x.shape, planes.shape, *map(layout, (x, mask, dx, residual)))
        run = _runners.get(key)
        if run is None:
            sums = project_layout(self.spec, side, dx is not None, summing, dtype)
            run = _runners.keep(key, self._planner("project", x, planes)(x, mask, planes, residual, dx, side, sums))
        return run(x, mask, planes, packed, dz, residual, dx)

    def _planner(self, stage: str, x: Tensor, planes: Tensor, portable: bool = False) -> Callable[..., Any]:
        if self.backend == "hopper" and not portable:
            return functools.partial(getattr(self._hopper, stage), self.spec, self.facts)
        config = BACKWARD[stage].config(stage_key(self.spec, x, planes), self.facts)
        return functools.partial(getattr(self._portable, stage), self.spec, self.facts, config)


def readable(gradient: Tensor) -> Tensor:
    """An upstream gradient can have any strides. It is copied unless every kernel can read it as it is."""
    *steps, last = gradient.stride()
    if gradient.data_ptr() % 16 == 0 and (
        gradient.is_contiguous() or (last == 1 and all(step and step % 16 == 0 for step in steps))
    ):
        return gradient
    return gradient.clone(memory_format=torch.contiguous_format)
