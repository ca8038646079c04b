"""The update of DTensors, and its tie into autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trinorm.ops.triangle_multiply.ops import needs_gradient, refuse_gradients
from trinorm.ops.triangle_multiply.sharded.checks import check_placements
from trinorm.ops.triangle_multiply.sharded.exchange import Ranks, shard_sizes
from trinorm.ops.triangle_multiply.sharded.plan import Share
from trinorm.ops.triangle_multiply.spec import Options, resolve_arithmetic
from trinorm.ops.triangle_multiply.weights import NAMES, FlatWeights
from trinorm.runtime.dtensors import from_dense_part, local_part
from trinorm.runtime.overlap import check_writable
from trinorm.runtime.tracing import needs_reference


# The order of the collectives and the reuse of their buffers are not the compiler's to change.
@torch.compiler.disable
def update(x: Any, mask: Tensor | None, weights: FlatWeights, options: Options, inplace: bool) -> Tensor:
    check_placements(x, mask, weights)
    if needs_reference():
        raise RuntimeError("the sharded update cannot run under torch.func, forward-mode derivatives or jit.trace")
    if inplace:
        refuse_gradients((x, mask, *weights))
        # The strides of the whole come first, because a rank without rows would find nothing wrong with its own.
        check_writable("x", x, {})
        check_writable("x", local_part(x), {name: local_part(w) for name, w in zip(NAMES, weights, strict=True)})
        with torch.no_grad():
            _share(x, mask, weights, options).forward(inplace=True)
        torch.autograd.graph.increment_version((x, local_part(x)))
        return x  # type: ignore[no-any-return]
    if needs_gradient((x, *weights)):
        return _Update.apply(options, x, mask, *weights)  # type: ignore[no-any-return]
    with torch.no_grad():
        return _placed_like(x, _share(x, mask, weights, options).forward())


class _Update(torch.autograd.Function):
    """It saves the DTensors themselves: a change in place does not show in the version of a local part."""

    @staticmethod
    def forward(ctx: Any, options: Options, x: DTensor, mask: Tensor | None, *weights: Tensor | None) -> Tensor:
        ctx.options = options._replace(arithmetic=resolve_arithmetic(options.arithmetic, x.device))
        kept: list[Tensor] = []
        y = _share(x, mask, weights, ctx.options).forward(kept=None if options.low_memory else kept)
        ctx.save_for_backward(x, mask, *weights, *kept)
        return _placed_like(x, y)

    @staticmethod
    def backward(ctx: Any, dy: DTensor) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("the sharded update has no second derivative, so it cannot take create_graph=True")
        x, mask, *kept = ctx.saved_tensors
        weights, kept = kept[: len(NAMES)], kept[len(NAMES) :]
        ctx.maybe_clear_saved_tensors()  # does nothing under retain_graph=True
        rows = local_part(dy.redistribute(x.device_mesh, x.placements))
        wanted = (ctx.needs_input_grad[1], *ctx.needs_input_grad[3:])
        gradients = _share(x, mask, weights, ctx.options).backward(rows, kept, wanted)
        dx, *others = (
            None if gradient is None else _placed_like(tensor, gradient)
            for tensor, gradient in zip((x, *weights), gradients, strict=True)
        )
        return None, dx, None, *others


def _share(x: DTensor, mask: Tensor | None, weights: FlatWeights, options: Options) -> Share:
    ranks, rows, own_mask = Ranks(x.device_mesh.get_group()), local_part(x), local_part(mask)
    if own_mask is not None and not (isinstance(mask, DTensor) and mask.placements[0].is_shard()):
        first = sum(shard_sizes(x.shape[-3], ranks.count)[: ranks.rank])
        own_mask = own_mask.narrow(-2, first, rows.shape[-3])
    return Share(ranks, rows, own_mask, [local_part(weight) for weight in weights], options)


def _placed_like(tensor: Tensor, local: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return local
    return from_dense_part(local, tensor.device_mesh, tensor.placements, tensor.shape)
