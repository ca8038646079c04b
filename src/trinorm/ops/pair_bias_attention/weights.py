"""The weights of attention with a pair bias, and their shapes."""

from typing import NamedTuple

from torch import Tensor

from trinorm.runtime.plan.record import Tensors


class AttentionWeights(NamedTuple):
    """In `nn.Linear`'s layout. Without `pair_weight`, the pairs are the bias already."""

    query_weight: Tensor
    query_bias: Tensor | None
    key_weight: Tensor
    value_weight: Tensor
    gate_weight: Tensor
    out_weight: Tensor
    pair_norm_weight: Tensor | None = None
    pair_norm_bias: Tensor | None = None
    pair_weight: Tensor | None = None

    @classmethod
    def among(cls, tensors: Tensors) -> "AttentionWeights":
        return cls._make(map(tensors.get, ATTENTION_NAMES))


ATTENTION_NAMES = AttentionWeights._fields
# Weights that a call may lack, as it may any bias.
OPTIONAL = ("norm_weight", "pair_norm_weight", "pair_weight")


def attention_shapes(width: int, inner: int, pair: int, heads: int) -> dict[str, tuple[int, ...]]:
    """`inner` is the width of all heads together."""
    maps = {f"{name}_weight": (inner, width) for name in ("query", "key", "value", "gate")}
    of_pairs = {"pair_norm_weight": (pair,), "pair_norm_bias": (pair,), "pair_weight": (heads, pair)}
    return {**maps, "query_bias": (inner,), "out_weight": (width, inner), **of_pairs}
