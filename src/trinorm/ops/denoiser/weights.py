"""A denoiser's weights, and the names and shapes that they have among the operation's inputs."""

from typing import Any, NamedTuple

from torch import Tensor

from trinorm.ops.diffusion_transformer.weights import LAYER_NAMES, ConditionWeights, conditioned_shapes
from trinorm.ops.pair_bias_attention.weights import attention_shapes
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.stacks import layers_of


class Widths(NamedTuple):
    fourier: int
    single: int
    atom: int
    token: int


def joint_shapes(widths: Widths) -> dict[str, tuple[int, ...]]:
    """Of the weights before, between and after the transformers. A norm has the name of the map that follows it."""
    fourier, single, atom, token = widths
    maps = {"noise": (single, fourier), "single": (token, single), "spread": (atom, token), "update": (3, atom)}
    shapes: dict[str, tuple[int, ...]] = {"fourier_weight": (fourier,), "fourier_bias": (fourier,)}
    shapes |= {"position_weight": (atom, 3), "pool_weight": (token, atom)}
    for name, shape in maps.items():
        shapes |= {f"{name}_norm_weight": shape[1:], f"{name}_norm_bias": shape[1:], f"{name}_weight": shape}
    return shapes


def transition_shapes(width: int, hidden: int) -> dict[str, tuple[int, ...]]:
    maps = {"activated_weight": (hidden, width), "up_weight": (hidden, width), "down_weight": (width, hidden)}
    return {"norm_weight": (width,), "norm_bias": (width,), **maps}


def layer_shapes(width: int, condition: int, hidden: int, pair: int, heads: int) -> dict[str, tuple[int, ...]]:
    return attention_shapes(width, width, pair, heads) | conditioned_shapes(width, condition, hidden)


def key_shapes(width: int, condition: int) -> dict[str, tuple[int, ...]]:
    """Of a second adaptive norm, from which an atom layer may make its keys and values."""
    maps = {"key_scale_weight": (width, condition), "key_scale_bias": (width,), "key_shift_weight": (width, condition)}
    return {"key_condition_weight": (condition,), **maps}


def key_condition(layer: Tensors) -> ConditionWeights | None:
    """It has no opening, and borrows attention's."""
    if layer.get("key_condition_weight") is None:
        return None
    return ConditionWeights._make([*(layer[name] for name in _KEY_NAMES), layer["attention_opening_weight"], None])


def prefixed(group: str, by_name: Tensors) -> dict[str, Any]:
    return {f"{group}_{name}": each for name, each in by_name.items()}


def layers_in(inputs: Tensors, group: str) -> list[dict[str, Any]]:
    """Each layer's own inputs, without the group's prefix."""
    return [{name: layer[f"{group}_{name}"] for name in _OWN[group]} for layer in layers_of(inputs, group)]


def heads_of(layer: Tensors) -> int:
    weight: Tensor | None = layer["pair_weight"]
    return int(layer["pair"].shape[-1] if weight is None else weight.shape[0])


TRANSFORMERS = ("encoder", "transformer", "decoder")
JOINT_NAMES = tuple(joint_shapes(Widths(0, 0, 0, 0)))
_KEY_NAMES = tuple(key_shapes(0, 0))
_OWN = {"conditioning": tuple(transition_shapes(0, 0)), "transformer": ("pair", *LAYER_NAMES)}
_OWN |= dict.fromkeys(("encoder", "decoder"), ("pair", *LAYER_NAMES, *_KEY_NAMES))
GROUPS = {group: tuple(f"{group}_{name}" for name in names) for group, names in _OWN.items()}
