"""Each backward stage's work on scratch tensors, with the results to expect, for tuning."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply import reference
from trinorm.ops.triangle_multiply.backward.sums import finish_layout, project_layout
from trinorm.ops.triangle_multiply.configs import StageKey
from trinorm.ops.triangle_multiply.trials import SAMPLED_ROWS, TOLERANCES, make_scene
from trinorm.ops.triangle_multiply.weights import unflatten
from trinorm.runtime.device import DeviceFacts
from trinorm.tuning.tunable import Trial, scratch

_LAUNCHES = "trinorm.ops.triangle_multiply.backward.launches"


def finish(key: StageKey, facts: DeviceFacts) -> Trial[Any]:
    scene = make_scene(key, facts)
    spec, x = scene.spec, scene.x
    t, dt = scene.planes(spec.hidden, 22), scene.planes(spec.hidden, 23)
    dy = scratch(*x.shape, dtype=spec.dtype, device=x.device, seed=24)
    dz = torch.empty_like(dy)

    def prepare(config: Any) -> Callable[[], list[Tensor]]:
        stage = importlib.import_module(_LAUNCHES).finish(spec, facts, config, x, t, dy, 1.0, finish_layout(spec))

        def run() -> list[Tensor]:
            stage(x, t, dy, scene.packed, dt, dz)
            return [dz[:, SAMPLED_ROWS], dt[:, :, SAMPLED_ROWS].movedim(0, -1)]

        return run

    def expected() -> list[Tensor]:
        named, rows = unflatten(scene.weights), x[:, SAMPLED_ROWS]
        z = reference.normalize_input(rows, named, scene.exact)

        def stage(z: Tensor, t: Tensor) -> Tensor:
            return reference.finish(rows, reference.output_gate(z, named), t, named, scene.exact)

        return _pull_back(stage, dy[:, SAMPLED_ROWS], z, t[:, :, SAMPLED_ROWS].movedim(0, -1))

    return Trial(prepare, expected, TOLERANCES[key.arithmetic])


def project(key: StageKey, facts: DeviceFacts) -> Trial[Any]:
    scene = make_scene(key, facts)
    spec, x = scene.spec, scene.x
    mask = scratch(*x.shape[:3], dtype=x.dtype, device=x.device, seed=21)
    da, dz, dx = scene.planes(spec.hidden, 22), torch.empty_like(x, dtype=spec.dtype), torch.empty_like(x)

    def prepare(config: Any) -> Callable[[], list[Tensor]]:
        layout = project_layout(spec, "left", is_last=True)
        stage = importlib.import_module(_LAUNCHES).project(spec, facts, config, x, mask, da, None, dx, "left", layout)

        def run() -> list[Tensor]:
            stage(x, mask, da, scene.packed, dz.zero_(), None, dx)
            return [dx[:, SAMPLED_ROWS]]

        return run

    def expected() -> list[Tensor]:
        named = unflatten(scene.weights)

        def stage(x: Tensor) -> Tensor:
            z = reference.normalize_input(x, named, scene.exact)
            return reference.project(z, mask[:, SAMPLED_ROWS], named, "left")

        return _pull_back(stage, da[:, :, SAMPLED_ROWS].movedim(0, -1), x[:, SAMPLED_ROWS])

    return Trial(prepare, expected, max(TOLERANCES.get(key.dtype, 0.0), TOLERANCES[key.arithmetic]))


def _pull_back(stage: Callable[..., Tensor], upstream: Tensor, *inputs: Tensor) -> list[Tensor]:
    with reference.recording_gradients():
        leaves = [tensor.double().clone().requires_grad_() for tensor in inputs]
        return list(torch.autograd.grad(stage(*leaves), leaves, upstream.double()))
