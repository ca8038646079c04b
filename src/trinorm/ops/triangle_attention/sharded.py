"""Triangle attention of a DTensor. Rows need nothing of each other but the bias, which every rank gathers.

The ending node first trades the shards of rows for shards of columns, and trades its update back.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trinorm.ops.layers import linear, product_dtype, without_autocast
from trinorm.ops.norm.api import layer_norm
from trinorm.ops.sharding import check_placements, local_inputs, placed_like, shard_sizes
from trinorm.ops.triangle_attention.reference import Options, oriented
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.torch.dtensors import local_part, shared_parts, watched
from trinorm.runtime.torch.overlap import check_writable
from trinorm.runtime.torch.tie import Tied
from trinorm.runtime.torch.tracing import needs_reference


# The order of the collectives is not the compiler's to change.
@torch.compiler.disable
def attend_sharded(run: Tied, inputs: Tensors, options: Options, inplace: bool) -> Any:
    check_placements(inputs)
    if needs_reference(inputs.values()):
        raise RuntimeError("sharded attention cannot run under torch.func, forward-mode derivatives or jit.trace")
    x, names = inputs["x"], [name for name in inputs if name.endswith(("_weight", "_bias"))]
    if inplace:
        # The strides of the whole, because a rank without rows would find nothing wrong with its own.
        check_writable("x", x, {})
    shards, own = Shards(x), local_inputs(inputs) | {"x": x.to_local()}
    own |= zip(names, shared_parts([inputs[name] for name in names], x), strict=True)
    y = (_ending if options.ending else _attend)(run, shards, own, options, inplace)
    if not inplace:
        return placed_like(x, watched(y, list(inputs.values())))
    torch.autograd.graph.increment_version((x, local_part(x)))
    return x


def _attend(run: Tied, shards: "Shards", own: Tensors, options: Options, inplace: bool) -> Tensor:
    x = own["x"]
    with without_autocast(x.device):
        z = layer_norm(x, x.shape[-1], own["norm_weight"], own["norm_bias"], options.eps)
        bias = oriented(linear(z.to(product_dtype(options.arithmetic, x.device)), own, "pair"), options).movedim(-1, -3)
    del z
    # The ranks' gradients of it are added in fp32.
    bias = shards.gather(bias.to(torch.promote_types(bias.dtype, torch.float32)), -2)
    given = {**own, "bias": bias.mT if options.transpose_bias else bias, "pair_weight": None, "pair_bias": None}
    options = options._replace(transpose_bias=False)
    return run(list(given.values()), options, inplace)[0]  # type: ignore[no-any-return]


def _ending(run: Tied, shards: "Shards", own: Tensors, options: Options, inplace: bool) -> Tensor:
    x, mask, scale = own["x"], own["mask"], own["update_scale"]
    mask = None if mask is None else shards.trade((mask != 0).to(torch.uint8), -2, -1)
    columns = {**own, "x": shards.trade(x, -3, -2), "mask": mask, "update_scale": None}
    dtype = operand_dtype(options.arithmetic) if options.add_input else options.out_dtype
    y = shards.trade(_attend(run, shards, columns, options._replace(add_input=False, out_dtype=dtype), False), -2, -3)
    y = y if scale is None else y * scale
    y = x + y if options.add_input else y
    return x.copy_(y) if inplace else y.to(options.out_dtype).contiguous()  # type: ignore[no-any-return]


class Shards:
    """Collectives that can be differentiated, for dimensions that are cut as x's rows are."""

    def __init__(self, x: Any) -> None:
        mesh = x.device_mesh
        self.group, self.sizes = mesh.get_group(), shard_sizes(x.shape[-3], mesh.size())
        self.rank = mesh.get_local_rank()

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        return self._join([tensor] * len(self.sizes), dim)

    def trade(self, tensor: Tensor, sharded: int, whole: int) -> Tensor:
        """The dimension that is sharded becomes whole, and the other one sharded."""
        return self._join(tensor.split(self.sizes, whole), sharded)

    def _join(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        shape = parts[self.rank].shape
        shapes = [(*shape[:dim], size, *shape[dim:][1:]) for size in self.sizes]
        return torch.cat(_AllToAll.apply(self.group, shapes, *parts), dim)


class _AllToAll(torch.autograd.Function):
    """Sends a part to each rank, and receives one of the given shape from each."""

    @staticmethod
    def forward(ctx: Any, group: Any, shapes: Sequence[Sequence[int]], *parts: Tensor) -> Any:
        ctx.group, ctx.shapes = group, [part.shape for part in parts]
        sent_sizes, sizes = [part.numel() for part in parts], [math.prod(shape) for shape in shapes]
        sent, received = parts[0].new_empty(sum(sent_sizes)), parts[0].new_empty(sum(sizes))
        for place, part in zip(sent.split(sent_sizes), parts, strict=True):
            place.view(part.shape).copy_(part)
        dist.all_to_all_single(received, sent, sizes, sent_sizes, group=group)
        return tuple(part.view(shape) for part, shape in zip(received.split(sizes), shapes, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *_AllToAll.apply(ctx.group, ctx.shapes, *gradients)
