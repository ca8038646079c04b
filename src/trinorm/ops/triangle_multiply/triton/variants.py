"""Which portable kernels serve each stage. The first that can does."""

from trinorm.ops.triangle_multiply.stages import Finish, FinishBackward, Project, ProjectBackward, Variants, always
from trinorm.ops.triangle_multiply.triton import (
    finish,
    finish_backward,
    project,
    project_backward,
    streamed,
)
from trinorm.runtime.plan.record import Plan

_SHARED_BYTES_PER_CHANNEL = 1280


def is_narrow(plan: Plan, stage: Project | Finish) -> bool:
    return max(stage.packed.width, stage.packed.hidden) <= 128


def is_fusable(stage: FinishBackward | ProjectBackward) -> bool:
    """Models train in 16 bits and put the gate after the output projection, so only that form has fused kernels."""
    options = stage.packed.options
    return options.dtype.itemsize == 2 and not (isinstance(stage, FinishBackward) and options.gate_before)


def _gradients_fit(plan: Plan, stage: FinishBackward | ProjectBackward) -> bool:
    width, hidden, _ = stage.packed.padded
    widest = 0 if plan.facts.is_amd else min(128, plan.facts.shared_memory // _SHARED_BYTES_PER_CHANNEL)
    return is_fusable(stage) and width == hidden <= widest


PORTABLE = Variants(
    project=[(is_narrow, project.launch), (always, streamed.project)],
    finish=[(is_narrow, finish.launch), (always, streamed.finish)],
    finish_backward=[(_gradients_fit, finish_backward.launch), (always, streamed.finish_backward)],
    project_backward=[(_gradients_fit, project_backward.launch), (always, streamed.project_backward)],
    stores_gate=lambda packed, dtype: False,
)
