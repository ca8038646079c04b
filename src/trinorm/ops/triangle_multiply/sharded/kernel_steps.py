"""What a rank computes between collectives, on the kernels. `x` is its rows, `[B, rows, N, C]`, of which it has some.

When a kernel cannot be built, the next back end repeats the step. So no step changes what it reads, except for the last
kernel of an in-place call.
"""

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.backward.stages import BackwardStages
from trinorm.ops.triangle_multiply.backward.sums import Sums
from trinorm.ops.triangle_multiply.spec import Spec
from trinorm.ops.triangle_multiply.stages import Stages
from trinorm.ops.triangle_multiply.weights import FlatWeights
from trinorm.runtime.device import DeviceFacts


class ForwardSteps:
    def __init__(self, backend: str, spec: Spec, facts: DeviceFacts) -> None:
        self._stages = Stages(backend, spec, facts)

    def project(
        self, x: Tensor, mask: Tensor | None, weights: FlatWeights, planes: Tensor, gates: Tensor | None, side: str
    ) -> None:
        self._stages.project(x, mask, self._stages.pack(weights), planes, gates, side)

    def contract(self, a: Tensor, b: Tensor, t: Tensor, incoming: bool, scale: float) -> None:
        self._stages.contract(a, b, t, incoming, scale)

    def finish(self, x: Tensor, t: Tensor, gates: Tensor | None, weights: FlatWeights, y: Tensor, scale: float) -> None:
        self._stages.finish(x, t, gates, self._stages.pack(weights), y, scale)


class BackwardSteps:
    def __init__(self, backend: str, spec: Spec, facts: DeviceFacts) -> None:
        self._stages = BackwardStages(backend, spec, facts)

    def finish(
        self, x: Tensor, t: Tensor, dy: Tensor, weights: FlatWeights, dt: Tensor, scale: float, summing: bool
    ) -> tuple[Tensor, Sums]:
        """Write `dt`, and return the output gate's part of `dz`."""
        dz = self._stages.new_dz(x)
        return dz, self._stages.finish(x, t, dy, self._stages.forward.pack(weights), dt, dz, scale, summing)

    def contract(self, dt: Tensor, other: Tensor, out: Tensor, side: str, incoming: bool) -> None:
        self._stages.contract(dt, other, out, side, incoming)

    def project(
        self,
        x: Tensor,
        mask: Tensor | None,
        da: Tensor,
        db: Tensor,
        dz: Tensor,
        residual: Tensor | None,
        weights: FlatWeights,
        summing: bool,
    ) -> tuple[Tensor, Sums]:
        """x's gradient, plus `residual`."""
        stages, packed = self._stages, self._stages.forward.pack(weights)
        dz = dz.clone()  # the kernels add to it
        dx = dz if dz.dtype == x.dtype else torch.empty_like(dz, dtype=x.dtype)
        sums = stages.project(x, mask, da, packed, "left", dz, summing)
        return dx, sums | stages.project(x, mask, db, packed, "right", dz, summing, dx, residual)
