"""A layer's weights, and the names and shapes that they have among an operation's inputs."""

from typing import NamedTuple

from torch import Tensor

from trinorm.ops.pair_bias_attention.weights import ATTENTION_NAMES, AttentionWeights
from trinorm.runtime.plan.record import Tensors


class ConditionWeights(NamedTuple):
    """How the condition `s` steers one half of a layer, with `n = LayerNorm(s)`, whose weight is `condition_weight`.

    The half reads `sigmoid(scale(n)) * LayerNorm(x) + shift(n)`, and its update is multiplied by `sigmoid(opening(s))`.
    """

    condition_weight: Tensor
    scale_weight: Tensor
    scale_bias: Tensor | None
    shift_weight: Tensor
    opening_weight: Tensor
    opening_bias: Tensor | None


class SwigluWeights(NamedTuple):
    """`down(silu(activated(z)) * up(z) * third(z))`. Only Boltz has a third factor."""

    activated_weight: Tensor
    up_weight: Tensor
    third_weight: Tensor | None
    down_weight: Tensor

    @property
    def factors(self) -> list[Tensor]:
        return [weight for weight in self[:3] if weight is not None]


class LayerWeights(NamedTuple):
    attention_condition: ConditionWeights
    attention: AttentionWeights
    transition_condition: ConditionWeights
    transition: SwigluWeights

    @classmethod
    def among(cls, tensors: Tensors) -> "LayerWeights":
        return cls._make([kind._make(map(tensors.get, names)) for kind, names in _PARTS])

    def flat(self) -> tuple[Tensor | None, ...]:
        """In the order of LAYER_NAMES."""
        return *self.attention_condition, *self.attention, *self.transition_condition, *self.transition


_HALVES = ("attention", "transition")
_FIRST, _SECOND = (tuple(f"{half}_{field}" for field in ConditionWeights._fields) for half in _HALVES)
_PARTS = (
    (ConditionWeights, _FIRST),
    (AttentionWeights, ATTENTION_NAMES),
    (ConditionWeights, _SECOND),
    (SwigluWeights, SwigluWeights._fields),
)
LAYER_NAMES = tuple(name for _, names in _PARTS for name in names)


def conditioned_shapes(width: int, condition: int, hidden: int) -> dict[str, tuple[int, ...]]:
    """Of all but attention's own weights."""
    shapes: dict[str, tuple[int, ...]] = {f"{name}_weight": (hidden, width) for name in ("activated", "up", "third")}
    for half in _HALVES:
        shapes[f"{half}_condition_weight"] = (condition,)
        shapes |= {f"{half}_{name}_weight": (width, condition) for name in ("scale", "shift", "opening")}
        shapes |= {f"{half}_{name}_bias": (width,) for name in ("scale", "opening")}
    return {**shapes, "down_weight": (width, hidden)}
