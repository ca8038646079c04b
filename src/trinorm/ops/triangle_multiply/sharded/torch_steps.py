"""The steps of `kernel_steps` on the `torch` back end. Their planes are the same, so ranks may differ in back end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply import reference
from trinorm.ops.triangle_multiply.backward.sums import Sums
from trinorm.ops.triangle_multiply.spec import Options, Spec, tf32_is_allowed
from trinorm.ops.triangle_multiply.weights import NAMES, FlatWeights, unflatten


class _Steps:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._wide = torch.promote_types(spec.dtype, torch.float32)

    def _options(self, out_dtype: torch.dtype) -> Options:
        spec = self._spec
        return Options(False, spec.gate_before, spec.eps, spec.add_input, spec.arithmetic, out_dtype, False)

    def _normalize(self, x: Tensor, weights: FlatWeights) -> Tensor:
        return reference.normalize_input(x, unflatten(weights), self._options(x.dtype))

    def _finish(self, x: Tensor, z: Tensor, t: Tensor, weights: FlatWeights, out_dtype: torch.dtype) -> Tensor:
        named = unflatten(weights)
        return reference.finish(x, reference.output_gate(z, named), t, named, self._options(out_dtype))

    def _unscaled(self, t: Tensor, x: Tensor, scale: float) -> Tensor:
        return _pairs(t, x) if scale == 1 else _pairs(t, x).to(self._wide) / scale

    def _multiply(self, left: Tensor, right: Tensor, out: Tensor, scale: float = 1.0) -> None:
        dtype = out.dtype
        if dtype == torch.float16:
            dtype = torch.float32  # before it is scaled, the sum can pass fp16's range
        elif self._spec.arithmetic == "ieee" and tf32_is_allowed(out.device):
            dtype = torch.float64
        with reference.without_autocast(out.device):
            torch.mul(left.to(dtype) @ right.to(dtype), scale, out=out)


class ForwardSteps(_Steps):
    def project(
        self, x: Tensor, mask: Tensor | None, weights: FlatWeights, planes: Tensor, gates: Tensor | None, side: str
    ) -> None:
        sides = ("left", "right") if side == "both" else (side,)
        with reference.without_autocast(x.device):
            z = self._normalize(x, weights)
            for name, part in zip(sides, planes.chunk(len(sides)), strict=True):
                _write(part, reference.project(z, mask, unflatten(weights), name))

    def contract(self, a: Tensor, b: Tensor, t: Tensor, incoming: bool, scale: float) -> None:
        self._multiply(a.mT if incoming else a, b if incoming else b.mT, t, scale)

    def finish(self, x: Tensor, t: Tensor, gates: Tensor | None, weights: FlatWeights, y: Tensor, scale: float) -> None:
        with reference.without_autocast(x.device):
            y.copy_(self._finish(x, self._normalize(x, weights), self._unscaled(t, x, scale), weights, y.dtype))


class BackwardSteps(_Steps):
    def finish(
        self, x: Tensor, t: Tensor, dy: Tensor, weights: FlatWeights, dt: Tensor, scale: float, summing: bool
    ) -> tuple[Tensor, Sums]:
        with reference.without_autocast(x.device):
            z, t = self._normalize(x, weights), self._unscaled(t, x, scale)
            with torch.enable_grad():
                z, t, leaves = _leaf(z), _leaf(t), self._leaves(weights, summing)
                y = self._finish(x.detach(), z, t, leaves, dy.dtype)
            (dz, dt_pairs), sums = _differentiate([y], [dy], [z, t], leaves)
        _write(dt, dt_pairs)
        return dz, sums

    def contract(self, dt: Tensor, other: Tensor, out: Tensor, side: str, incoming: bool) -> None:
        if incoming:
            self._multiply(other, dt.mT if side == "left" else dt, out)
        else:
            self._multiply(dt if side == "left" else dt.mT, other, out)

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
        with reference.without_autocast(x.device), torch.enable_grad():
            x, leaves = _leaf(x), self._leaves(weights, summing)
            z = self._normalize(x, leaves)
            a, b = (reference.project(z, mask, unflatten(leaves), side) for side in ("left", "right"))
            (dx,), sums = _differentiate([z, a, b], [dz, _pairs(da, x), _pairs(db, x)], [x], leaves)
        return (dx if residual is None else dx + residual).contiguous(), sums

    def _leaves(self, weights: FlatWeights, summing: bool) -> FlatWeights:
        """Widened, so that the ranks' sums are added before they are rounded to the weights' dtype."""
        return [
            None if weight is None else _leaf(weight.to(torch.promote_types(weight.dtype, self._wide)), summing)
            for weight in weights
        ]


def _leaf(tensor: Tensor, wanted: bool = True) -> Tensor:
    return tensor.detach().requires_grad_(wanted)


def _differentiate(
    outputs: Sequence[Tensor], upstream: Sequence[Tensor], inputs: Sequence[Tensor], weights: FlatWeights
) -> tuple[Sequence[Tensor], Sums]:
    """The gradients of `inputs`, and of those weights that want one and were used."""
    named = {name: w for name, w in zip(NAMES, weights, strict=True) if w is not None and w.requires_grad}
    gradients: Any = torch.autograd.grad(outputs, [*inputs, *named.values()], upstream, allow_unused=True)
    sums = zip(named, gradients[len(inputs) :], strict=True)
    return gradients[: len(inputs)], {name: gradient for name, gradient in sums if gradient is not None}


def _pairs(planes: Tensor, x: Tensor) -> Tensor:
    return planes[..., : x.shape[2]].movedim(0, -1)


def _write(planes: Tensor, pairs: Tensor) -> None:
    _pairs(planes, pairs).copy_(pairs)
    planes[..., pairs.shape[2] :].zero_()
