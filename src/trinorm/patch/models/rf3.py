"""RosettaFold 3, from the package rc-foundry."""

import inspect
from typing import Any

import torch
from torch import Tensor

from trinorm.patch.call import Declined, Inputs
from trinorm.patch.layers.pair_block import PairBlock, Steps
from trinorm.patch.models.model import Model

_STEPS = ("tri_mul_outgoing", "tri_mul_incoming", "tri_attn_start", "tri_attn_end", "z_transition")
_CHECKPOINTED = Declined("it checkpoints itself, so its modules run singly")


def _pairformer(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor | None, Tensor]:
    for name in _STEPS:
        z = steps.add(name, z, None)
    if (s := given["S_I"]) is not None:
        s = s + block.attention_pair_bias(s, None, z, Beta_II=torch.tensor([0.0], device=z.device))
        s = s + block.s_transition(s)
    return s, z


def _undecorated(wrapper: Any) -> Any:
    """Its decorator checkpoints a forward and hides the signature. The fused layers keep little for a backward pass."""
    return inspect.getclosurevars(wrapper).nonlocals["function"]


def _plain_update(self: Any, pair: Tensor) -> Tensor:
    """On cuEquivariance the update does not divide by the length, as its plain path does."""
    z = self.norm_in(pair)
    left, right = (self.p_in(z) * self.g_in(z).sigmoid()).chunk(2, -1)
    products = torch.einsum("bikd,bjkd->bijd" if self.direction == "outgoing" else "bkid,bkjd->bijd", left, right)
    return self.p_out(self.norm_out(products)) * self.g_out(z).sigmoid()  # type: ignore[no-any-return]


def _plain_attention(self: Any, pair: Tensor, bias: Tensor) -> Any:
    return self._forward_vanilla(pair, bias)


_BLOCK = PairBlock(
    "RF3",
    {"S_I": "single", "Z_II": "pair"},
    _pairformer,
    _STEPS,
    dropouts=("drop_row", "drop_col"),
    shared=("tensor",),
    objection=lambda given, needs_gradient: _CHECKPOINTED if needs_gradient else None,
)

MODEL = Model(
    (_BLOCK.recogniser(),),
    stand_ins={
        "foundry.training.checkpoint.activation_checkpointing.<locals>.wrapper": _undecorated,
        "rf3.model.layers.attention.TriangleMultiplication._forward_cuequivariance": lambda own: _plain_update,
        "rf3.model.layers.attention.TriangleAttention._forward_cuequivariance": lambda own: _plain_attention,
    },
    heavy_layers=(
        "OuterProductMean_AF3",
        "MSAPairWeightedAverage",
        "AttentionPairBiasDiffusion",
        "PairformerDeepspeed",
    ),
)
