"""The definition, in plain torch operations, stage by stage."""

import torch
from torch import Tensor

from trinorm.ops.layers import layer_norm, linear, product_dtype, updated, without_autocast
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.planes import planes_shape, to_planes
from trinorm.runtime.plan.record import Tensors


def triangle_multiply(inputs: Tensors, options: Options) -> Tensors:
    with without_autocast(inputs["x"].device):
        z = normalize_input(inputs, options)
        t = contract(project(z, inputs, "left"), project(z, inputs, "right"), options)
        return {"y": finish(z, t, inputs, options)}


def planes(inputs: Tensors, options: Options) -> Tensors:
    """What the forward kernels keep for the backward ones."""
    x = inputs["x"]
    with without_autocast(x.device):
        z = normalize_input(inputs, options)
        a, b = project(z, inputs, "left"), project(z, inputs, "right")
        kept = {"ab": torch.cat([a, b], -1), "t": contract(a, b, options) * options.product_scale(x.shape[-2])}
    return {
        name: to_planes(each.to(options.dtype), planes_shape(each.shape[-1], x.shape)) for name, each in kept.items()
    }


def normalize_input(inputs: Tensors, options: Options) -> Tensor:
    x = inputs["x"]
    return layer_norm(x, inputs, "norm_in", options.eps, product_dtype(options.arithmetic, x.device))


def project(z: Tensor, inputs: Tensors, side: str) -> Tensor:
    gated, mask = linear(z, inputs, f"{side}_gate").sigmoid() * linear(z, inputs, side), inputs["mask"]
    return gated if mask is None else gated * mask.unsqueeze(-1).to(z.dtype)


def contract(a: Tensor, b: Tensor, options: Options) -> Tensor:
    equation = "...kih,...kjh->...ijh" if options.incoming else "...ikh,...jkh->...ijh"
    if a.dtype == torch.float16:
        # The sum can pass fp16's range.
        a, b = a.float(), b.float()
    return torch.einsum(equation, a, b)


def output_gate(z: Tensor, inputs: Tensors) -> Tensor:
    return linear(z, inputs, "out_gate").sigmoid()


def finish(z: Tensor, t: Tensor, inputs: Tensors, options: Options) -> Tensor:
    gate, u = output_gate(z, inputs), layer_norm(t, inputs, "norm_out", options.eps, z.dtype)
    y = linear(gate * u, inputs, "out") if options.gate_before else gate * linear(u, inputs, "out")
    return updated(inputs["x"] if options.add_input else None, y, inputs["update_scale"], options.out_dtype)
