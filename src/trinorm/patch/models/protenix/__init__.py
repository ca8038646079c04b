"""Protenix."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.patch.call import Inputs
from trinorm.patch.layers.alignment import AlignmentLayer
from trinorm.patch.layers.linear_maps import NEEDS_GRADIENT
from trinorm.patch.layers.msa_block import MsaBlock
from trinorm.patch.layers.pair_block import ROWS, TRIANGLES, PairBlock, Steps, shared_along
from trinorm.patch.layers.pair_stack import PairStack
from trinorm.patch.layers.single_layer import (
    SingleLayer,
    Widths,
    adaptive,
    in_windows,
    out_of_windows,
    under,
    with_windows,
)
from trinorm.patch.layers.stack_layer import StackLayer, pair_masks
from trinorm.patch.models.model import Model
from trinorm.patch.models.openfold import MAPS
from trinorm.patch.models.protenix.denoiser import SAMPLER, denoiser_of
from trinorm.patch.proof.form import dense
from trinorm.patch.signature import KernelFlag

# The pair block


def pairformer_steps(
    block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any, rate: float, **attention_flags: Any
) -> tuple[Tensor | None, Tensor]:
    inplace = bool(given["inplace_safe"])
    overwrites = inplace and given.get("triangle_multiplicative") != "cuequivariance"
    for name in TRIANGLES:
        scale = None
        if rate > 0 and not inplace:
            scale = F.dropout(z.new_ones(shared_along(z, ROWS), dtype=steps.next_draws_dtype()), rate)
        # Protenix copies before the ending node, so the caller's tensor never holds the result.
        ends = name == "tri_att_end"
        z = steps.add(name, z, mask, scale, inplace=overwrites and not ends, transposed=ends)
    s, z = given["s"], steps.add("pair_transition", z, None, inplace=inplace)
    if block.c_s > 0:
        s = s + block.attention_pair_bias(a=s, s=None, z=z, **attention_flags)
        s = s + block.single_transition(s)
    return s, z


def _pairformer(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor | None, Tensor]:
    rate = block.p_drop
    return pairformer_steps(block, steps, given, z, mask, rate if block.training else 0)


BLOCK = PairBlock(
    "Protenix", {"s": "single", "z": "pair", "pair_mask": "pair_mask"}, _pairformer, (*TRIANGLES, "pair_transition")
)
_PAIRS = StackLayer(
    BLOCK,
    lambda given: pair_masks(given["pair_mask"]),
    spent=lambda given: ("z",) * (given["inplace_safe"] and given["triangle_multiplicative"] != "cuequivariance"),
)
_STACKS = (
    PairStack("blocks", _PAIRS._replace(single=("attention_pair_bias", "single_transition"))),
    PairStack("blocks", _PAIRS),
)


# MSA layers. Its outer product mean is OpenFold's.


def _msa_stack(stack: Any, steps: Any, given: Inputs, z: Tensor, mask: Any) -> Any:
    """As in evaluation. In training it pads and checkpoints, which the proof refuses, so its children run singly."""
    return steps.update_alignment(given["m"], z, None, inplace=True)


def _msa(block: Any, steps: Any, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor | None, Tensor]:
    z = steps.update_pairs(given["m"], z, None, given["chunk_size"])
    m = None if block.is_last_block else block.msa_stack(given["m"], z)
    flags = {name: given[name] for name in given if name not in ("m", "z", "pair_mask")}
    return m, block.pair_stack(s=None, z=z, pair_mask=mask, **flags)[1]


_MSA_LAYERS = (
    AlignmentLayer(
        "Protenix",
        ("m", "z"),
        {
            **{"layernorm_m": "norm", "linear_no_bias_mv": "value", "linear_no_bias_mg": "gate"},
            **{"layernorm_z": "pair_norm", "linear_no_bias_z": "pair", "linear_no_bias_out": "out"},
        },
        lambda module: {},
    ),
    MsaBlock(
        PairBlock(
            "Protenix",
            {"m": "msa", "z": "pair"},
            _msa_stack,
            (),
            objection=lambda given, needs_gradient: NEEDS_GRADIENT if needs_gradient else None,
        ),
        average="msa_pair_weighted_averaging",
        transition="transition_m",
    ),
    MsaBlock(
        PairBlock(
            "Protenix",
            {"m": "msa", "z": "pair", "pair_mask": "pair_mask"},
            _msa,
            (),
            results={"pair_stack": lambda z, given: (None, z)},
        ),
        "outer_product_mean_msa",
    ),
)


# Attention with a pair bias, and diffusion layers


def _tokens(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    a, pair = given["a"], given["z"]
    if given["n_queries"] or pair is None or pair.dim() != a.dim() + 1:
        return None
    if given["enable_efficient_fusion"]:
        # The pairs come normalized, but for the norm's weight, and with their channels first.
        weights["pair_weight"] = weights["pair_weight"] * weights.pop("pair_norm_weight")
        weights.pop("pair_norm_bias", None)
        pair = pair.movedim(-3, -1)
    return {"x": a, "pair": pair, "condition": given["s"] if "up_weight" in weights else None}


def _token_sample(module: Any, widths: Widths) -> dict[str, Any]:
    s = dense(1, 5, widths.condition) if widths.condition else None
    return {"a": dense(2, 5, widths.x), "s": s, "z": dense(1, 5, 5, widths.pair)}


def _atoms(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    attention, a, s, pair = module.attention_pair_bias, given["a"], given["s"], given["z"]
    queries, keys, atoms = given["n_queries"], given["n_keys"], a.shape[-2]
    if not (queries and keys) or keys < queries or queries % 2 or keys % 2 or pair is None or pair.dim() != a.dim() + 2:
        return None
    padding = ((keys - queries) // 2, (keys - queries) // 2 + -atoms % queries)
    normalized = attention.layernorm_kv(a=attention.layernorm_a(a=a, s=s), s=s)
    return {
        "x": in_windows(a, queries),
        "condition": in_windows(s, queries),
        "keys": F.pad(normalized, (0, 0, *padding)).unfold(-2, keys, queries).mT,
        "pair": pair,
        "mask": F.pad(a.new_ones(atoms), padding).unfold(0, keys, queries),
    }


def _atom_sample(module: Any, widths: Widths) -> dict[str, Any]:
    rows = {"a": dense(2, 11, widths.x), "s": dense(1, 11, widths.condition)}
    return {**rows, "z": dense(1, 3, 4, 8, widths.pair), "n_queries": 4, "n_keys": 8}


_ATTENTION_ROLES = {**under("attention", MAPS), "layernorm_z": "pair_norm", "linear_nobias_z": "pair"}
_NORM = ("layernorm_s", "linear_s", "linear_nobias_s")
_TRANSITION_MAPS = {"linear_nobias_a1": "activated", "linear_nobias_a2": "up", "linear_nobias_b": "down"}

_ATTENTION = SingleLayer(
    "Protenix's attention with pair bias",
    ("a", "s", "z", "n_queries", "n_keys"),
    {**_ATTENTION_ROLES, "layernorm_a": "norm"},
    "n_heads",
    _tokens,
    _token_sample,
    operations=("conv2d",),
)
_LAYER = _ATTENTION._replace(
    name="Protenix's diffusion layer",
    roles={
        **under("attention_pair_bias", {**_ATTENTION_ROLES, "linear_a_last": "attention_opening"}),
        **adaptive("attention_pair_bias.layernorm_a", "attention", *_NORM),
        **adaptive("conditioned_transition_block.adaln", "transition", *_NORM),
        **under("conditioned_transition_block", {**_TRANSITION_MAPS, "linear_s": "transition_opening"}),
    },
    finish=lambda module, given, y: (y, given["s"], given["z"]),
)
_ATOMS = _LAYER._replace(
    name="Protenix's atom layer",
    arrange=_atoms,
    sample=_atom_sample,
    finish=lambda module, given, y: (out_of_windows(given, y), given["s"], given["z"]),
    resized=with_windows,
    key_parts=("attention_pair_bias.layernorm_kv",),
    operations=("pad", "unfold"),
)


def plain_layer_norm(forward: Any) -> Any:
    """What its CUDA extension computes: in the input's dtype, whatever the weights' or autocast's."""
    return _layer_norm


def _layer_norm(self: Any, input: Tensor) -> Tensor:
    weight, bias = (None if each is None else each.to(input.dtype) for each in (self.weight, self.bias))
    with torch.autocast(input.device.type, enabled=False):
        return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps).to(input.dtype)


_DIFFUSION = (_LAYER, _ATOMS, denoiser_of(_LAYER.roles), SAMPLER)
MODEL = Model(
    tuple(each.recogniser() for each in (BLOCK, *_STACKS, *_MSA_LAYERS, _ATTENTION, *_DIFFUSION)),
    (
        KernelFlag("triangle_multiplicative", "torch", "cuequivariance", in_place="new tensor"),
        KernelFlag("triangle_attention", "torch", "cuequivariance"),
    ),
    {"protenix.model.layer_norm.layer_norm.FusedLayerNorm.forward": plain_layer_norm},
    ("OuterProductMean", "PairWeightedAveraging", "AttentionPairBias", "DiffusionTransformerBlock"),
)
