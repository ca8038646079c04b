"""The steps of `kernel_steps` on the `torch` back end. Their planes are the same, so ranks may differ in back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.ops.layers import product_dtype, without_autocast
from trinorm.ops.triangle_multiply import reference
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.planes import to_planes
from trinorm.ops.triangle_multiply.weights import NAMES
from trinorm.runtime.plan.record import Tensors


class Step(NamedTuple):
    options: Options
    factor: float  # of the product
    side: str = "both"

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.options.dtype, torch.float32)


def project(given: Tensors, step: Step) -> Tensors:
    sides = ("left", "right") if step.side == "both" else (step.side,)
    with without_autocast(given["x"].device):
        z = reference.normalize_input(given, step.options)
        made = {"planes": torch.cat([reference.project(z, given, side) for side in sides], -1)}
        made |= {} if given["gates"] is None else {"gates": reference.output_gate(z, given)}
    return {name: to_planes(pairs, given[name].shape) for name, pairs in made.items()}


def multiply(given: Tensors, step: Step) -> Tensors:
    dtype = product_dtype(step.options.arithmetic, given["out"].device)
    # Before it is scaled, the sum can pass fp16's range.
    dtype = torch.float32 if dtype == torch.float16 else dtype
    with without_autocast(given["out"].device):
        return {"out": (given["left"].to(dtype) @ given["right"].to(dtype)).mul_(step.factor)}


def finish(given: Tensors, step: Step) -> Tensors:
    with without_autocast(given["x"].device):
        z = reference.normalize_input(given, step.options)
        return {"y": reference.finish(z, _product(given, step), given, step.options)}


def finish_backward(given: Tensors, step: Step) -> Tensors:
    with without_autocast(given["x"].device):
        z, t = reference.normalize_input(given, step.options), _product(given, step)
        with torch.enable_grad():
            leaves = _leaves(given, step, dz=z, dt=t)
            y = reference.finish(leaves["dz"], leaves["dt"], {**given, **leaves}, step.options)
        made = _differentiate([y], [given["grad_y"]], leaves, step)
    dz = made["dz"].to(step.options.dtype).contiguous()
    return {**made, "dz": dz, "dt": to_planes(made["dt"], given["dt"].shape)}


def project_backward(given: Tensors, step: Step) -> Tensors:
    with without_autocast(given["x"].device), torch.enable_grad():
        leaves = _leaves(given, step, x=given["x"])
        z = reference.normalize_input(inputs := {**given, **leaves}, step.options)
        a, b = (reference.project(z, inputs, side) for side in ("left", "right"))
        made = _differentiate([z, a, b], [given["dz"], _pairs(given, "da"), _pairs(given, "db")], leaves, step)
    return {**made, "x": (made["x"] + given["grad_y"] if step.options.add_input else made["x"]).contiguous()}


def _pairs(given: Tensors, name: str) -> Tensor:
    shape = given["x"].shape[:-1]
    return given[name][..., : shape[-1]].movedim(0, -1).reshape(*shape, -1)  # type: ignore[no-any-return]


def _product(given: Tensors, step: Step) -> Tensor:
    return _pairs(given, "t") if step.factor == 1 else _pairs(given, "t").to(step.wide) / step.factor


def _leaves(given: Tensors, step: Step, **others: Tensor) -> dict[str, Tensor]:
    weights = {name: given[name] for name in NAMES if given[name] is not None}
    widened = {name: weight.to(torch.promote_types(weight.dtype, step.wide)) for name, weight in weights.items()}
    return {name: tensor.detach().requires_grad_() for name, tensor in (widened | others).items()}


def _differentiate(outputs: Sequence[Tensor], upstream: Sequence[Tensor], leaves: Tensors, step: Step) -> Tensors:
    gradients: Any = torch.autograd.grad(outputs, list(leaves.values()), upstream, allow_unused=True)
    used = {name: gradient for name, gradient in zip(leaves, gradients, strict=True) if gradient is not None}
    return {name: gradient.to(step.wide) if name in NAMES else gradient for name, gradient in used.items()}
