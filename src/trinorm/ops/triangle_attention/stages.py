"""The forward stages around attention. A Hopper plan gets portable kernels where it must."""

from torch import Tensor

from trinorm.blocks.pairs import is_aligned
from trinorm.ops.triangle_attention.packing import MOST_HOPPER_HEADS, Packed
from trinorm.runtime.plan.record import Plan


def project(plan: Plan, x: Tensor, packed: Packed, qkv: Tensor | None, pair: Tensor | None) -> None:
    if _fits_hopper(plan, packed, x):
        # Older Tritons have no Gluon.
        from trinorm.ops.triangle_attention.hopper.project import project as launch
    else:
        from trinorm.ops.triangle_attention.triton.project import project as launch
    launch(plan, x, packed, qkv, pair)


def finish(plan: Plan, x: Tensor, attended: Tensor, scale: Tensor | None, packed: Packed, y: Tensor) -> None:
    if _fits_hopper(plan, packed, x, y):
        from trinorm.ops.triangle_attention.hopper.finish import finish as launch
    else:
        from trinorm.ops.triangle_attention.triton.finish import finish as launch
    launch(plan, x, attended, scale, packed, y)


def _fits_hopper(plan: Plan, packed: Packed, *pairs: Tensor) -> bool:
    has_sizes = (
        pairs[0].shape[3] in (64, 128) and packed.hidden in (64, 128) and packed.options.heads <= MOST_HOPPER_HEADS
    )
    return plan.backend == "hopper" and packed.maps.itemsize == 2 and has_sizes and all(map(is_aligned, pairs))
