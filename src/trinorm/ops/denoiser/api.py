"""The function that `patch` calls, and its checks.

| Input | Shape | Is |
|---|---|---|
| `x` | `[B, S, A, 3]` | The scaled, noisy coordinates of each structure's samples. |
| `level` | `[B]` | The noise level that they share, as the Fourier embedding takes it. |
| `single`, `mask` | `[B, N, C]`, `[B, N]` | The tokens' conditioning before the noise level is added, and their mask. |
| `atoms`, `atom_condition` | `[B, A, C]` | The atoms before their coordinates are added, and their conditioning. |
| `atom_tokens` | `[B, A]` | Each atom's token. One that is out of range is none. |
| `window_keys` | `[B, W, K]` | The atoms to which each window attends. One out of range has a zero key and value. |
| `window_mask` | `[B, W, K]` | Which of those count. Where none does, all do. |
| A layer's `pair` | `[B, N, N, C]`, or `[B, W, Q, K, C]` | Its bias, or what its weights make that from. |
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trinorm.ops import arguments
from trinorm.ops.attention.problem import WIDEST_HEAD
from trinorm.ops.denoiser import reference
from trinorm.ops.denoiser.cases import CASES
from trinorm.ops.denoiser.reference import Options
from trinorm.ops.denoiser.weights import (
    GROUPS,
    JOINT_NAMES,
    TRANSFORMERS,
    Widths,
    joint_shapes,
    key_shapes,
    layer_shapes,
    prefixed,
    transition_shapes,
)
from trinorm.runtime.arithmetic import choose_arithmetic
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.stacks import stacked
from trinorm.runtime.torch.run import Run, prepare

_FEATURES = ("single", "mask", "atoms", "atom_condition", "atom_tokens", "window_keys", "window_mask")
_SHARED = ("x", "level", *_FEATURES, *JOINT_NAMES)
_INPUTS = (*_SHARED, *(name for names in GROUPS.values() for name in names))
_OPTIONAL = ("third_weight", "pair_norm_weight", "pair_weight")


def prepare_denoiser(
    x: torch.Tensor,
    shared: Tensors,
    layers: Mapping[str, Sequence[Tensors]],
    *,
    eps: float,
    count_eps: float = 0.0,
    precision: str | None = None,
    chains_keys: bool = False,
    keeps_tokens: bool = False,
) -> Run:
    """A run that takes `x` and `level`, and gives the update of the coordinates, shaped like `x`, and the tokens.

    `shared` has the other inputs of the table above, and the weights that are no layer's. `layers` has, for each of
    `GROUPS`, each layer's inputs without the group's prefix.
    """
    operation = stacked(DENOISER, **{group: len(layers[group]) for group in GROUPS})
    inputs = {**shared, "x": x}
    for group in GROUPS:
        for index, layer in enumerate(layers[group]):
            inputs |= prefixed(f"{group}.{index}.{group}" if index else group, layer)
    settings = eps, count_eps, precision, chains_keys, keeps_tokens
    return prepare(operation, [inputs.get(name) for name in operation.inputs], settings)


def _check(
    inputs: Tensors, autocast: torch.dtype | None, eps: float, count_eps: float, precision: str | None, *kinds: bool
) -> Options:
    arguments.check_eps(eps)
    arguments.check_precision(precision)
    batch, _, atoms, _ = _sizes(inputs, "x", "B", "S", "A", 3)
    _sizes(inputs, "level", batch)
    _, tokens, single = _sizes(inputs, "single", batch, "N", "C")
    atom, condition = (_sizes(inputs, name, batch, atoms, "C")[2] for name in ("atoms", "atom_condition"))
    _sizes(inputs, "atom_tokens", batch, atoms, is_index=True)
    _, windows, keys = _sizes(inputs, "window_keys", batch, "W", "K", is_index=True)
    x = inputs["x"]
    arguments.check_factor("mask", inputs["mask"], (batch, tokens), x, whole=2)
    if inputs["window_mask"] is None:
        raise TypeError(f"window_mask is None, expected a tensor of shape {(batch, windows, keys)}")
    arguments.check_factor("window_mask", inputs["window_mask"], (batch, windows, keys), x, whole=3)

    token, hidden = (arguments.rows_of(inputs, name, "H") for name in ("pool_weight", "conditioning_up_weight"))
    widths = Widths(_sizes(inputs, "fourier_weight", "F")[0], single, atom, token)
    shapes = joint_shapes(widths) | prefixed("conditioning", transition_shapes(single, hidden))
    for group in TRANSFORMERS:
        if group == "transformer":
            pair = _sizes(inputs, "transformer_pair", batch, tokens, tokens, "C")[-1]
            shapes |= _layer_shapes(inputs, group, token, single, pair)
        else:
            *_, queries, _, pair = _sizes(inputs, f"{group}_pair", batch, windows, "Q", keys, "C")
            if not 0 <= windows * queries - atoms < queries:
                raise ValueError(f"{group}_pair has {windows} windows of {queries}, expected enough for {atoms} atoms")
            shapes |= _layer_shapes(inputs, group, atom, condition, pair)
    arguments.check_weights(inputs, shapes, str(widths))
    return Options(float(eps), float(count_eps), choose_arithmetic(autocast or x.dtype, precision), x.dtype, *kinds)


def _shapes(inputs: Tensors, options: Options) -> dict[str, Shape | None]:
    x = inputs["x"]
    tokens = Shape((*x.shape[:2], inputs["single"].shape[1], inputs["pool_weight"].shape[0]), options.out_dtype)
    return {"y": Shape(x.shape, options.out_dtype), "tokens": tokens if options.keeps_tokens else None}


def _layer_shapes(inputs: Tensors, group: str, width: int, condition: int, pair: int) -> dict[str, Any]:
    projects = inputs[f"{group}_pair_weight"] is not None
    heads = arguments.rows_of(inputs, f"{group}_pair_weight", "H") if projects else pair
    if width % heads or width // heads > WIDEST_HEAD:
        raise ValueError(f"{group}_pair gives {heads} heads, expected {width} channels in heads of up to {WIDEST_HEAD}")
    shapes = layer_shapes(width, condition, arguments.rows_of(inputs, f"{group}_up_weight", "H"), pair, heads)
    if inputs.get(f"{group}_key_condition_weight") is not None:
        shapes |= key_shapes(width, condition)
    absent = [name for name in _OPTIONAL if inputs[f"{group}_{name}"] is None]
    return prefixed(group, {name: shape for name, shape in shapes.items() if name not in absent})


def _sizes(inputs: Tensors, name: str, *expected: int | str, is_index: bool = False) -> Any:
    """A letter stands for any size."""
    tensor = inputs[name]
    (arguments.check_index_tensor if is_index else arguments.check_float_tensor)(name, tensor)
    arguments.check_device(name, tensor, inputs["x"])
    sizes = zip(tensor.shape, expected, strict=False)
    if tensor.dim() != len(expected) or any(not isinstance(each, str) and size != each for size, each in sizes):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected ({', '.join(map(str, expected))})")
    return tensor.shape


DENOISER = Operation(
    name="denoiser",
    is_private=True,
    inputs=_INPUTS,
    outputs=("y", "tokens"),
    options=Options,
    check=_check,
    shapes=_shapes,
    reference=reference.denoiser,
    planners="trinorm.ops.denoiser.plan",
    cases=CASES,
    constants=_INPUTS,
    groups=GROUPS,
    changing=("x", "level"),
    remedy="Try fewer samples in a call.",
)
