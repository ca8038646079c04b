"""The stages of the backward pass, over any block of rows and columns. Tensors are as in the forward stages.

    finish     dy -> dt, and the output gate's part of dz (the gradient of the normalized input)
    contract   dt -> da or db, for any group of channels
    project    da or db -> more of dz; the second call takes dz through the input norm to dx

Taking one side at a time lets `da` and `db` share a buffer, and lets a side's weight gradients fit in registers.
`finish` and `project` return the block's fp32 sums for their weights, or nothing with `summing=False`.
"""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plans import PlanCache
from trinorm.triangle.backward.sums import Sums
from trinorm.triangle.packing import Packed
from trinorm.triangle.spec import Spec
from trinorm.triangle.stages import Stages, layout
from trinorm.triangle.tunables import BACKWARD, stage_key

_runners: PlanCache[Callable[..., Sums]] = PlanCache()


class BackwardStages:
    """One back end's kernels for one `Spec` on one device. `forward` has `pack`, `new_planes` and `multiply`."""

    def __init__(self, backend: str, spec: Spec, facts: DeviceFacts) -> None:
        self.backend, self.spec, self.facts = backend, spec, facts
        self.forward = Stages(backend, spec, facts)
        self._portable = importlib.import_module("trinorm.triangle.backward.launches")

    def new_dz(self, x: Tensor) -> Tensor:
        return torch.empty(x.shape, dtype=self.spec.dtype, device=x.device)

    def finish(
        self, x: Tensor, t: Tensor, dy: Tensor, packed: Packed, dt: Tensor, dz: Tensor, scale: float, summing: bool
    ) -> Sums:
        """Write `dz`, and `dt` with zeros in its padding. `t` was scaled by `scale`; `dt` is the unscaled sum's."""
        dy = readable(dy)
        key = (self, scale, summing, x.shape, layout(x), layout(dy), t.shape)
        run = _runners.get(key)
        if run is None:
            config = BACKWARD["finish"].config(stage_key(self.spec, x, dt), self.facts)
            run = _runners.keep(key, self._portable.finish(self.spec, self.facts, config, x, t, dy, scale, summing))
        return run(x, t, dy, packed, dt, dz)

    def contract(self, dt: Tensor, other: Tensor, out: Tensor, side: str, incoming: bool) -> None:
        """`out = da` from `other = b` for the "left" side, or `out = db` from `other = a` for the "right"."""
        dt, other, out = dt.flatten(0, 1), other.flatten(0, 1), out.flatten(0, 1)
        if incoming:
            self.forward.multiply(other, dt.mT if side == "left" else dt, out)
        else:
            self.forward.multiply(dt if side == "left" else dt.mT, other, out)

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
    ) -> Sums:
        """Add to `dz` what comes from one side's gradient, `planes`. The sides may come in either order.

        For the second, pass a dense `dx`, which may be `dz`. It gets x's gradient plus `residual`, `dz` is used up,
        and the sums include the input norm's.
        """
        residual = None if residual is None else readable(residual)
        key = (self, side, summing, x.shape, layout(x), layout(mask), planes.shape, layout(dx), layout(residual))
        run = _runners.get(key)
        if run is None:
            config = BACKWARD["project"].config(stage_key(self.spec, x, planes), self.facts)
            run = self._portable.project(self.spec, self.facts, config, x, mask, planes, residual, dx, side, summing)
            _runners.keep(key, run)
        return run(x, mask, planes, packed, dz, residual, dx)


def readable(gradient: Tensor) -> Tensor:
    """An upstream gradient can have any strides. It is copied unless every kernel can read it as it is."""
    *steps, last = gradient.stride()
    if gradient.data_ptr() % 16 == 0 and (
        gradient.is_contiguous() or (last == 1 and all(step and step % 16 == 0 for step in steps))
    ):
        return gradient
    return gradient.clone(memory_format=torch.contiguous_format)
