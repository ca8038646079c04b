"""Each forward kernel's work on scratch tensors, with the results to expect, for tuning."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply import reference
from trinorm.ops.triangle_multiply.backends import launch_module
from trinorm.ops.triangle_multiply.configs import MultiplyKey, StageKey
from trinorm.ops.triangle_multiply.hopper_configs import PanelKey
from trinorm.ops.triangle_multiply.packing import Packed, new_packed, packed_shapes
from trinorm.ops.triangle_multiply.spec import Options, Spec
from trinorm.ops.triangle_multiply.weights import NAMES, FlatWeights, expected_shapes, unflatten
from trinorm.runtime.device import DeviceFacts
from trinorm.tuning.tunable import Trial, scratch

TOLERANCES = {"bfloat16": 1.5e-2, "float16": 3e-3, "tf32": 3e-3, "ieee": 1e-5}
# Every tile runs the same code, so comparing each 37th row costs little and misses little.
SAMPLED_ROWS = slice(None, None, 37)


@dataclasses.dataclass(frozen=True)
class Scene:
    spec: Spec
    exact: Options  # for the float64 reference
    x: Tensor
    weights: FlatWeights
    packed: Packed

    def planes(self, channels: int, seed: int) -> Tensor:
        return scratch(channels, *self.x.shape[:3], dtype=self.spec.dtype, device=self.x.device, seed=seed)


def scratch_weights(spec: Spec, dtype: torch.dtype, device: torch.device) -> FlatWeights:
    weights: list[Tensor | None] = []
    shapes = expected_shapes(spec.width, spec.hidden, spec.gate_before)
    for seed, (name, shape) in enumerate(zip(NAMES, shapes, strict=True)):
        weight = scratch(*shape, dtype=dtype, device=device, seed=seed)
        if len(shape) == 2:
            weights.append(weight / shape[1] ** 0.5)
        else:
            weights.append(weight if spec.has_bias or name.startswith("norm") else None)
    return weights


def make_scene(key: StageKey, facts: DeviceFacts) -> Scene:
    spec = Spec(key.width, key.hidden, key.gate_before, 1e-5, False, key.arithmetic, has_bias=False)
    exact = Options(False, key.gate_before, spec.eps, False, "float64", torch.float64, False)
    length = (768 if key.large else 384) if facts.is_gpu else 16
    dtype, device = getattr(torch, key.dtype), facts.device
    weights = scratch_weights(spec, dtype, device)
    packed = new_packed(packed_shapes(spec), spec.dtype, device)
    if device.type != "meta":
        launch_module("triton").pack(spec, facts)(*weights, *packed)
    return Scene(
        spec, exact, scratch(1, length, length, key.width, dtype=dtype, device=device, seed=20), weights, packed
    )


def project(backend: str, key: StageKey, facts: DeviceFacts) -> Trial[Any]:
    scene = make_scene(key, facts)
    spec, x, packed = scene.spec, scene.x, scene.packed
    mask = scratch(*x.shape[:3], dtype=x.dtype, device=x.device, seed=21)
    planes = scene.planes(2 * spec.hidden, 22)
    gates = scene.planes(spec.gate_width, 23) if spec.stores_gate else None
    results = [written[:, :, SAMPLED_ROWS].movedim(0, -1) for written in (planes, gates) if written is not None]

    def prepare(config: Any) -> Callable[[], list[Tensor]]:
        launch = launch_module(backend).project(spec, facts, config, x, mask, planes, gates, "both")

        def run() -> list[Tensor]:
            launch(x, mask, packed.inputs, packed.vectors, planes, gates)
            return results

        return run

    def expected() -> list[Tensor]:
        named = unflatten(scene.weights)
        z = reference.normalize_input(x[:, SAMPLED_ROWS], named, scene.exact)
        sides = [reference.project(z, mask[:, SAMPLED_ROWS], named, side) for side in ("left", "right")]
        return [torch.cat(sides, -1), reference.output_gate(z, named)][: len(results)]

    return Trial(prepare, expected, TOLERANCES[key.arithmetic])


def finish(backend: str, key: StageKey, facts: DeviceFacts) -> Trial[Any]:
    scene = make_scene(key, facts)
    spec, x, packed = scene.spec, scene.x, scene.packed
    t = scene.planes(spec.hidden, 22)
    gates = scene.planes(spec.gate_width, 23) if spec.stores_gate else None
    y = torch.empty_like(x, dtype=getattr(torch, key.out_dtype))

    def prepare(config: Any) -> Callable[[], list[Tensor]]:
        launch = launch_module(backend).finish(spec, facts, config, x, t, y, 1.0)

        def run() -> list[Tensor]:
            launch(x, t, gates, *packed, y)
            return [y[:, SAMPLED_ROWS]]

        return run

    def expected() -> list[Tensor]:
        named = unflatten(scene.weights)
        if gates is None:
            gate = reference.output_gate(reference.normalize_input(x[:, SAMPLED_ROWS], named, scene.exact), named)
        else:
            gate = gates[:, :, SAMPLED_ROWS].movedim(0, -1).double()
        return [reference.finish(x[:, SAMPLED_ROWS], gate, t[:, :, SAMPLED_ROWS].movedim(0, -1), named, scene.exact)]

    tolerance = TOLERANCES.get(key.out_dtype, 0.0)
    return Trial(prepare, expected, max(tolerance, TOLERANCES[key.arithmetic]))


def multiply(backend: str, key: MultiplyKey, facts: DeviceFacts) -> Trial[Any]:
    spec = Spec(64, 64, False, 1e-5, False, key.arithmetic, has_bias=False)
    length = key.columns if isinstance(key, PanelKey) else 384
    shape = (128, length, length) if facts.is_gpu else (2, 48, 48)
    left, right, out = (scratch(*shape, dtype=spec.dtype, device=facts.device, seed=seed) for seed in range(3))
    left, right = left.mT if key.transposed & 1 else left, right.mT if key.transposed & 2 else right

    def prepare(config: Any) -> Callable[[], list[Tensor]]:
        launch = launch_module(backend).multiply(spec, facts, config, left, right, out, 1.0)

        def run() -> list[Tensor]:
            launch(left, right, out)
            return [out]

        return run

    return Trial(prepare, lambda: [left.double() @ right.double()], TOLERANCES[key.arithmetic])
