"""Triangle attention of a DTensor. Rows need nothing of each other but the bias, which every rank gathers.

The ending node first trades the shards of rows for shards of columns, and trades its update back.
"""

from typing import Any

import torch
from torch import Tensor

from trinorm.ops.layers import linear, product_dtype, without_autocast
from trinorm.ops.norm.api import layer_norm
from trinorm.ops.sharding.placements import check_call, local_inputs, overwritten, placed_like
from trinorm.ops.sharding.ranks import Ranks
from trinorm.ops.triangle_attention.reference import Options, oriented
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.torch.dtensors import shared_parts, watched
from trinorm.runtime.torch.tie import Tied


# The order of the collectives is not the compiler's to change.
@torch.compiler.disable
def attend_sharded(run: Tied, inputs: Tensors, options: Options, inplace: bool) -> Any:
    check_call("attention", inputs, inplace)
    x, names = inputs["x"], [name for name in inputs if name.endswith(("_weight", "_bias"))]
    own = local_inputs(inputs, ranks := Ranks(x)) | {"x": x.to_local()}
    own |= zip(names, shared_parts([inputs[name] for name in names], x), strict=True)
    y = (_ending if options.ending else _attend)(run, ranks, own, options, inplace)
    return overwritten(x) if inplace else placed_like(x, watched(y, list(inputs.values())))


def _attend(run: Tied, ranks: Ranks, own: Tensors, options: Options, inplace: bool) -> Tensor:
    x = own["x"]
    with without_autocast(x.device):
        z = layer_norm(x, x.shape[-1], own["norm_weight"], own["norm_bias"], options.eps)
        bias = oriented(linear(z.to(product_dtype(options.arithmetic, x.device)), own, "pair"), options).movedim(-1, -3)
    del z
    # The ranks' gradients of it are added in fp32.
    bias = ranks.gather(bias.to(torch.promote_types(bias.dtype, torch.float32)), -2)
    given = {**own, "bias": bias.mT if options.transpose_bias else bias, "pair_weight": None, "pair_bias": None}
    options = options._replace(transpose_bias=False)
    return run(list(given.values()), options, inplace)[0]  # type: ignore[no-any-return]


def _ending(run: Tied, ranks: Ranks, own: Tensors, options: Options, inplace: bool) -> Tensor:
    x, mask, scale = own["x"], own["mask"], own["update_scale"]
    mask = None if mask is None else ranks.trade((mask != 0).to(torch.uint8), -2, -1)
    columns = {**own, "x": ranks.trade(x, -3, -2), "mask": mask, "update_scale": None}
    dtype = operand_dtype(options.arithmetic) if options.add_input else options.out_dtype
    y = ranks.trade(_attend(run, ranks, columns, options._replace(add_input=False, out_dtype=dtype), False), -2, -3)
    y = y if scale is None else y * scale
    y = x + y if options.add_input else y
    return x.copy_(y) if inplace else y.to(options.out_dtype).contiguous()  # type: ignore[no-any-return]
