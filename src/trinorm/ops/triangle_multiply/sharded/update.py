"""The update of DTensors, and its tie into autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trinorm.ops.sharding.placements import check_call, local_inputs, overwritten, placed_like
from trinorm.ops.sharding.ranks import Ranks
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.sharded.share import Share
from trinorm.ops.triangle_multiply.weights import NAMES
from trinorm.runtime.arithmetic import resolved
from trinorm.runtime.internals import release_saved_tensors
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.torch.dtensors import local_part
from trinorm.runtime.torch.overlap import check_writable


# The order of the collectives and the reuse of their buffers are not the compiler's to change.
@torch.compiler.disable
def update(operation: Operation, inputs: Tensors, options: Options, inplace: bool) -> Any:
    check_call("update", inputs, inplace)
    x = inputs["x"]
    options = resolved(options, x.device)
    if inplace:
        check_writable("x", local_part(x), {name: local_part(inputs[name]) for name in NAMES})
        with torch.no_grad():
            _share(operation, inputs, options).forward(inplace=True)
        return overwritten(x)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs.values()):
        return _Update.apply(operation, options, *inputs.values())
    with torch.no_grad():
        return placed_like(x, _share(operation, inputs, options).forward())


class _Update(torch.autograd.Function):
    """It saves the DTensors themselves: a change in place does not show in the version of a local part."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, options: Options, *tensors: Any) -> Tensor:
        ctx.operation, ctx.options = operation, options
        kept: list[Tensor] = []
        share = _share(operation, dict(zip(operation.inputs, tensors, strict=True)), options)
        y = share.forward(kept=None if options.low_memory else kept)
        ctx.save_for_backward(*tensors, *kept)
        return placed_like(tensors[0], y)

    @staticmethod
    def backward(ctx: Any, dy: DTensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("the sharded update has no second derivative, so it cannot take create_graph=True")
        names, kept = ctx.operation.inputs, list(ctx.saved_tensors)
        inputs = {name: kept.pop(0) for name in names}
        release_saved_tensors(ctx)
        rows = local_part(dy.redistribute(inputs["x"].device_mesh, inputs["x"].placements))
        wanted = [name for name, is_needed in zip(names, ctx.needs_input_grad[2:], strict=True) if is_needed]
        gradients = _share(ctx.operation, inputs, ctx.options).backward(rows, kept, wanted)
        return None, None, *(placed_like(inputs[name], gradients[name]) if name in wanted else None for name in names)


def _share(operation: Operation, inputs: Tensors, options: Options) -> Share:
    ranks = Ranks(inputs["x"])
    return Share(operation, ranks, local_inputs(inputs, ranks), options)
