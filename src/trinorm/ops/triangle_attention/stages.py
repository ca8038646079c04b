"""The forward stages around attention. A Hopper plan gets portable kernels where it must."""

from torch import Tensor

from trinorm.blocks.pairs import is_aligned
from trinorm.ops.triangle_attention.packing import MOST_HOPPER_HEADS, Packed, pack_weights
from trinorm.ops.triangle_attention.reference import Options
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import round_up


def project(plan: Plan, x: Tensor, packed: Packed, qkv: Tensor | None, pair: Tensor | None) -> None:
    if _fits_hopper(plan, packed, x):
        # Older Tritons have no Gluon.
        from trinorm.ops.triangle_attention.hopper.project import project as launch
    else:
        from trinorm.ops.triangle_attention.triton.project import project as launch
    launch(plan, x, packed, qkv, pair)


def project_bias(plan: Plan, x: Tensor, weights: Tensors, eps: float, arithmetic: str) -> Tensor:
    """Another attention's bias, laid out as `pair` is. `weights` are the norm's, and `pair_weight`."""
    (batch, rows, columns, _), heads = x.shape, len(weights["pair_weight"])
    packed = pack_weights(plan, weights, Options(heads, False, False, eps, False, arithmetic, x.dtype, False))
    project(plan, x, packed, None, bias := plan.new((batch, heads, rows, round_up(columns, 16)), packed.maps.dtype))
    return bias


def finish(plan: Plan, x: Tensor, attended: Tensor, scale: Tensor | None, packed: Packed, y: Tensor) -> None:
    if _fits_hopper(plan, packed, x, y):
        from trinorm.ops.triangle_attention.hopper.finish import finish as launch
    else:
        from trinorm.ops.triangle_attention.triton.finish import finish as launch
    launch(plan, x, attended, scale, packed, y)


def _fits_hopper(plan: Plan, packed: Packed, *pairs: Tensor) -> bool:
    has_sizes = (
        pairs[0].shape[3] in (64, 128) and packed.hidden in (0, 64, 128) and packed.options.heads <= MOST_HOPPER_HEADS
    )
    return plan.backend == "hopper" and packed.maps.itemsize == 2 and has_sizes and all(map(is_aligned, pairs))
