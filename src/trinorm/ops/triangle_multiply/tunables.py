"""The triangle update's kernels, as the tuning store sees them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply import configs, hopper_configs, trials
from trinorm.ops.triangle_multiply.backward import configs as backward_configs
from trinorm.ops.triangle_multiply.backward import trials as backward_trials
from trinorm.ops.triangle_multiply.configs import MultiplyConfig, MultiplyKey, StageKey, TileConfig
from trinorm.ops.triangle_multiply.hopper_configs import FinishConfig, PanelConfig, PanelKey, ProjectConfig
from trinorm.ops.triangle_multiply.spec import Spec
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import round_up
from trinorm.tuning.tunable import Tunable

# C and H in the trunks and template stacks of today's folding models.
_USUAL_WIDTHS = ((128, 128), (64, 64), (64, 128), (256, 256))


def stage_key(spec: Spec, x: Tensor, out: Tensor) -> StageKey:
    return configs.make_stage_key(spec, x.dtype, out.dtype, x.numel() // spec.width)


def multiply_key(spec: Spec, left: Tensor, right: Tensor) -> MultiplyKey:
    return MultiplyKey(spec.arithmetic, (left.stride(2) != 1) + 2 * (right.stride(2) != 1))


def panel_key(spec: Spec, left: Tensor, right: Tensor) -> PanelKey:
    return PanelKey(spec.arithmetic, multiply_key(spec, left, right).transposed, round_up(right.shape[2], 128))


def _column_buckets(key: PanelKey) -> list[PanelKey]:
    return [dataclasses.replace(key, columns=columns) for columns in hopper_configs.OWN_PRODUCT_COLUMNS]


def _panel_keys(widths: Sequence[int] | None, dtype: torch.dtype | None) -> list[PanelKey]:
    if dtype == torch.float32:
        return []
    arithmetic = configs.dtype_name(dtype or torch.bfloat16)
    return [key for transposed in (0, 1, 2) for key in _column_buckets(PanelKey(arithmetic, transposed, 0))]


def _size_buckets(key: StageKey) -> list[StageKey]:
    return [dataclasses.replace(key, large=large) for large in (False, True)]


def stage_keys(stage: str, backend: str, widths: Sequence[int] | None, dtype: torch.dtype | None) -> list[StageKey]:
    name = "bfloat16" if dtype is None else configs.dtype_name(dtype)
    # Each form: the dtypes of x and of the result, and the arithmetic.
    if name == "float32":
        forms = [(name, name, "tf32"), (name, name, "ieee")] if backend == "triton" else []
    else:
        forms = [(name, name, name), ("float32", name, name)]
    shapes = (
        list(_USUAL_WIDTHS) if widths is None else [(round_up(width, 64),) * 2 for width in widths if width <= 1024]
    )
    if backend == "triton" and widths is None:
        shapes = shapes[:1]
    keys = [StageKey(*shape, False, *form, False) for shape in shapes for form in forms]
    if widths is None and dtype is None and backend == "triton":
        keys += [StageKey(128, 128, False, "float32", "float32", arithmetic, False) for arithmetic in ("tf32", "ieee")]
    if widths is None and dtype is None and backend == "hopper":
        out = "float16" if stage == "project" else "float32"
        keys += [StageKey(width, 128, True, "float32", out, "float16", False) for width in (128, 384)]
    if backend == "hopper":
        keys = [key for key in keys if key.width <= 256 or (key.width <= 384 and key.hidden <= 128)]
    return [bucket for key in keys for bucket in _size_buckets(key)]


def _multiply_keys(widths: Sequence[int] | None, dtype: torch.dtype | None) -> list[MultiplyKey]:
    if dtype not in (None, torch.float32):
        return []
    return [MultiplyKey(arithmetic, transposed) for arithmetic in ("tf32", "ieee") for transposed in (0, 1, 2)]


def _stage(
    stage: str, backend: str, config_type: type, candidates: Callable[[StageKey, DeviceFacts], Sequence[Any]]
) -> Tunable[StageKey, Any]:
    return Tunable(
        name=f"triangle.{stage}" + ("_hopper" if backend == "hopper" else ""),
        backend=backend,
        key_type=StageKey,
        config_type=config_type,
        heuristic=lambda key, facts: candidates(key, facts)[0],
        candidates=candidates,
        trial=functools.partial(getattr(trials, stage), backend),
        buckets=_size_buckets,
        keys=functools.partial(stage_keys, stage, backend),
    )


PROJECT = {
    "triton": _stage("project", "triton", TileConfig, configs.project_candidates),
    "hopper": _stage("project", "hopper", ProjectConfig, hopper_configs.project_candidates),
}
FINISH = {
    "triton": _stage("finish", "triton", TileConfig, configs.tile_candidates),
    "hopper": _stage("finish", "hopper", FinishConfig, hopper_configs.finish_candidates),
}
MULTIPLY = Tunable(
    name="triangle.multiply",
    backend="triton",
    key_type=MultiplyKey,
    config_type=MultiplyConfig,
    heuristic=lambda key, facts: configs.multiply_candidates(key, facts)[0],
    candidates=configs.multiply_candidates,
    trial=functools.partial(trials.multiply, "triton"),
    buckets=lambda key: [key],
    keys=_multiply_keys,
)
MULTIPLY_HOPPER = Tunable(
    name="triangle.multiply_hopper",
    backend="hopper",
    key_type=PanelKey,
    config_type=PanelConfig,
    heuristic=lambda key, facts: hopper_configs.panel_candidates(key, facts)[0],
    candidates=hopper_configs.panel_candidates,
    trial=functools.partial(trials.multiply, "hopper"),
    buckets=_column_buckets,
    keys=_panel_keys,
)

# The portable kernels. The Hopper ones have nothing to choose.
BACKWARD: dict[str, Tunable[StageKey, TileConfig]] = {
    stage: dataclasses.replace(
        _stage(stage, "triton", TileConfig, backward_configs.tile_candidates),
        name=f"triangle.{stage}_backward",
        trial=getattr(backward_trials, stage),
    )
    for stage in ("finish", "project")
}

TUNABLES: tuple[Tunable[Any, Any], ...] = (
    *PROJECT.values(),
    *FINISH.values(),
    MULTIPLY,
    MULTIPLY_HOPPER,
    *BACKWARD.values(),
)
