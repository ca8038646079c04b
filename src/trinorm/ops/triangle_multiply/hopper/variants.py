"""Which kernels serve each stage on Hopper. The first that can does."""

import torch

from trinorm.ops.triangle_multiply.hopper import (
    finish,
    finish_backward,
    finish_backward_streamed,
    finish_wide,
    project,
    project_backward,
    project_backward_streamed,
)
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.planes import WIDEST_RECOMPUTED_GATE
from trinorm.ops.triangle_multiply.stages import FinishBackward, ProjectBackward, Variants, always
from trinorm.ops.triangle_multiply.triton.variants import PORTABLE, is_fusable
from trinorm.runtime.plan.record import Plan


def _gradients_fit(plan: Plan, stage: FinishBackward | ProjectBackward) -> bool:
    return is_fusable(stage) and stage.packed.padded[:2] in ((64, 64), (64, 128), (128, 128))


def _is_256_wide(plan: Plan, stage: FinishBackward | ProjectBackward) -> bool:
    """The backward pass is then a quarter faster on kernels of its own than on the portable ones."""
    packed, options = stage.packed, stage.packed.options
    is_one_dtype = stage.x.dtype == options.dtype == options.out_dtype
    return is_fusable(stage) and packed.width == packed.hidden == 256 and is_one_dtype


def _stores_gate(packed: Packed, dtype: torch.dtype) -> bool:
    """The first stage is bound by its products, and the streamed last stage has time for one more."""
    streams = dtype == packed.options.dtype and not packed.options.gate_before
    return packed.width > (256 if streams else WIDEST_RECOMPUTED_GATE)


HOPPER = Variants(
    project=[(always, project.launch)],
    finish=[(lambda plan, stage: stage.gates is not None, finish_wide.launch), (always, finish.launch)],
    finish_backward=[
        (_gradients_fit, finish_backward.launch),
        (_is_256_wide, finish_backward_streamed.launch),
        *PORTABLE.finish_backward,
    ],
    project_backward=[
        (_gradients_fit, project_backward.launch),
        (_is_256_wide, project_backward_streamed.launch),
        *PORTABLE.project_backward,
    ],
    stores_gate=_stores_gate,
)
