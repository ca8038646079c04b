"""The definition, in plain torch operations: the `torch` back end, and the source of second derivatives."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.layers import layer_norm, linear, product_dtype, without_autocast
from trinorm.runtime.plan.record import Tensors

ACTIVATIONS = {"silu": F.silu, "relu": F.relu}


class Options(NamedTuple):
    activation: str
    eps: float
    add_input: bool
    arithmetic: str
    out_dtype: torch.dtype


def transition(inputs: Tensors, options: Options) -> Tensors:
    x = inputs["x"]
    with without_autocast(x.device):
        z = layer_norm(x, inputs, "norm", options.eps, product_dtype(options.arithmetic, x.device))
        return {"y": finish(linear(hidden(z, inputs, options), inputs, "down"), inputs, options)}


def hidden(z: Tensor, inputs: Tensors, options: Options) -> Tensor:
    activate, up = ACTIVATIONS[options.activation], linear(z, inputs, "up")
    return activate(up) if inputs["gate_weight"] is None else activate(linear(z, inputs, "gate")) * up


def finish(update: Tensor, inputs: Tensors, options: Options) -> Tensor:
    if inputs["mask"] is not None:
        update = update * inputs["mask"].unsqueeze(-1).to(torch.promote_types(update.dtype, options.out_dtype))
    if options.add_input:
        update = inputs["x"] + update
    return update.to(options.out_dtype).contiguous()
