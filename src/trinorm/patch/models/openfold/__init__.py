"""OpenFold 3, and the flags of OpenFold 2."""

import sys
from typing import Any

import torch
from torch import Tensor

from trinorm.patch.call import Declined, Inputs
from trinorm.patch.layers.alignment import AlignmentLayer
from trinorm.patch.layers.msa_block import MsaBlock
from trinorm.patch.layers.pair_block import ATTENTIONS, ROWS, TRIANGLES, UPDATES, PairBlock, Steps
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
from trinorm.patch.layers.triangle_attention import whole_keys
from trinorm.patch.models.model import Model
from trinorm.patch.models.openfold.denoiser import SAMPLER, denoiser_of, wants_fp32_attention
from trinorm.patch.proof.form import dense
from trinorm.patch.signature import KernelFlag

# Pair blocks


def _steps(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any, overwrites: bool) -> Tensor:
    inplace, layer = bool(given["inplace_safe"]), block.ps_dropout_row_layer
    for name in TRIANGLES if getattr(block, "tri_mul_first", True) else (*ATTENTIONS, *UPDATES):
        if name in UPDATES:
            # Updates in place have no dropout.
            z = steps.add(name, z, mask, None if overwrites else steps.drawn_by(layer, z, ROWS), inplace=overwrites)
        else:
            scale, ends = steps.drawn_by(layer, z, ROWS), name == "tri_att_end"
            z = steps.add(name, z, mask, scale, inplace=inplace, transposed=ends, transpose_bias=ends)
    return steps.add("pair_transition", z, mask if given["_mask_trans"] else None, inplace=inplace)


def _pairs(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> Tensor:
    overwrites = bool(given["inplace_safe"]) and not given.get("use_cueq_triangle_kernels")
    return _steps(block, steps, given, z, mask, overwrites)


def _templates(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> Tensor:
    """One template at a time, which sets the order of the random numbers and bounds the memory."""
    inplace = bool(given["inplace_safe"])
    results = [
        _steps(block, steps, given, z.narrow(-4, index, 1), mask.narrow(-3, index, 1), inplace)
        for index in range(z.shape[-4])
    ]
    return z if inplace else results[0] if len(results) == 1 else torch.cat(results, -4)


_PAIRS = PairBlock(
    "OpenFold 3",
    {"z": "pair", "pair_mask": "pair_mask"},
    _pairs,
    (*TRIANGLES, "pair_transition"),
    dropouts=("ps_dropout_row_layer",),
)
_BLOCKS = (_PAIRS, _PAIRS._replace(inputs={"t": "pair", "mask": "pair_mask"}, forward=_templates))


def _masks(given: Inputs) -> dict[str, Tensor | None]:
    pair, single = given["pair_mask"], given["single_mask"]
    transitions = {"transition": pair, "single_transition": single} if given["_mask_trans"] else {}
    return {**pair_masks(pair), "single_attention": whole_keys(single), **transitions}


_STACK = PairStack(
    "blocks",
    StackLayer(
        _PAIRS._replace(inputs={"s": "single", "z": "pair", "single_mask": "mask", "pair_mask": "pair_mask"}),
        _masks,
        ("attn_pair_bias", "single_transition"),
        "pair_stack",
        single_in_fp32=True,
        transpose_bias=True,
        spent=lambda given: ("s", "z")[: 2 - bool(given.get("use_cueq_triangle_kernels"))] * given["inplace_safe"],
    ),
)


# MSA layers


def _msa(block: Any, steps: Any, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    m, msa_mask, chunk_size, inplace = given["m"], given["msa_mask"], given["chunk_size"], bool(given["inplace_safe"])
    if block.opm_first:
        z = steps.update_pairs(m, z, msa_mask, chunk_size, inplace=inplace)
    if not block.skip_msa_update:
        scale, kept = steps.drawn_by(block.msa_dropout_layer, m, ROWS), msa_mask if given["_mask_trans"] else None
        m = steps.update_alignment(m, z, mask, chunk_size, scale=scale, transition_mask=kept, inplace=inplace)
        if not block.opm_first:
            z = steps.update_pairs(m, z, msa_mask, chunk_size, inplace=inplace)
    flags = {name: given[name] for name in given if name.startswith("use_") or name in _PAIR_STACKS_FLAGS}
    attention_chunk = chunk_size if given["_attn_chunk_size"] is None else given["_attn_chunk_size"]
    return m, block.pair_stack(z=z, pair_mask=mask, _attn_chunk_size=attention_chunk, **flags)


def _offloads(given: Inputs, needs_gradient: bool) -> Declined | None:
    return Declined("it is asked to offload its inputs") if given["_offload_inference"] else None


_PAIR_STACKS_FLAGS = ("chunk_size", "inplace_safe", "_mask_trans")
# Protenix's is the same.
_OUTER_PRODUCT = AlignmentLayer(
    "OpenFold",
    ("m", "mask"),
    {"layer_norm": "norm", "linear_1": "left", "linear_2": "right", "linear_out": "out"},
    lambda module: {"count_offset": float(module.eps), "min_count": 0, "divide_bias": True},
)
_MSA_LAYERS = (
    _OUTER_PRODUCT,
    AlignmentLayer(
        "OpenFold 3",
        ("m", "z", "mask"),
        {
            **{"layer_norm_m": "norm", "linear_v": "value", "linear_g": "gate", "linear_o": "out"},
            **{"layer_norm_z": "pair_norm", "linear_z": "pair"},
        },
        lambda module: {"mask_penalty": float(module.inf)},
    ),
    MsaBlock(
        PairBlock(
            "OpenFold 3",
            {"m": "msa", "z": "pair", "msa_mask": "msa_mask", "pair_mask": "pair_mask"},
            _msa,
            (),
            dropouts=("msa_dropout_layer",),
            objection=_offloads,
        ),
        "outer_product_mean",
        "msa_att_row",
        "msa_transition",
    ),
)


# Attention with a pair bias, and diffusion layers


def _attention(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    return {"x": given["a"], "pair": given["z"], "mask": whole_keys(given["mask"])}


def _layer(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    inputs = {"x": given["a"], "condition": given["s"], "pair": given["z"], "mask": whole_keys(given["mask"])}
    return {**inputs, "update_mask": given["mask"] if given["_mask_trans"] else None}


def _atoms(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    """Its windows shift at the chain's ends, and its mask has an entry for each pair, so its own code makes both."""
    attention, a, mask = module.attention_pair_bias, given["a"], given["mask"]
    if mask is None:
        return None
    to_windows = sys.modules[type(attention).__module__].convert_single_rep_to_blocks
    x, keys, (mask_bias, bias) = attention._prep_block_inputs(a=a, z=given["z"], mask=mask)
    s, key_s, _ = to_windows(ql=given["s"], n_query=attention.n_query, n_key=attention.n_key, atom_mask=mask)
    return {
        "x": x,
        "condition": s,
        "keys": attention.layer_norm_a_k(keys, key_s),
        "pair": (mask_bias + bias).movedim(-3, -1),
        "update_mask": in_windows(mask.unsqueeze(-1), attention.n_query)[..., 0] if given["_mask_trans"] else None,
    }


def _token_sample(module: Any, widths: Widths) -> dict[str, Any]:
    return {"a": dense(2, 2, 5, widths.x), "z": dense(2, 1, 5, 5, widths.pair), "mask": dense(2, 1, 5)}


def _atom_sample(module: Any, widths: Widths) -> dict[str, Any]:
    attention = module.attention_pair_bias
    atoms = 2 * attention.n_query - 1
    return {
        "a": dense(1, 2, atoms, widths.x),
        "s": dense(1, 1, atoms, widths.condition),
        "z": dense(1, 1, 2, attention.n_query, attention.n_key, attention.linear_z.in_features),
        "mask": dense(1, 1, atoms),
    }


def _without_padding(given: Inputs) -> Inputs:
    """A padded query has a bias of -1e9 at all its keys, so its result is nothing but rounding."""
    return given if given["mask"] is None else {**given, "mask": given["mask"].new_ones(given["mask"].shape)}


MAPS = {f"linear_{role[0]}": role for role in ("query", "key", "value", "gate", "out")}
_NORM = ("layer_norm_s", "linear_g", "linear_s")
_COMMON = {
    **under("attention_pair_bias", {**under("mha", MAPS), "linear_ada_out": "attention_opening"}),
    **adaptive("conditioned_transition.layer_norm", "transition", *_NORM),
    **under("conditioned_transition.swiglu", {"linear_a": "activated", "linear_b": "up"}),
    **under("conditioned_transition", {"linear_out": "down", "linear_g": "transition_opening"}),
}

_ATTENTION = SingleLayer(
    "OpenFold 3's attention with pair bias",
    ("a", "z", "mask"),
    {**under("mha", MAPS), "layer_norm_a": "norm", "layer_norm_z": "pair_norm", "linear_z": "pair"},
    "mha.no_heads",
    _attention,
    _token_sample,
    objection=wants_fp32_attention,
)
_LAYER = _ATTENTION._replace(
    name="OpenFold 3's diffusion layer",
    inputs=("a", "s", "z", "mask"),
    roles={
        **_COMMON,
        **adaptive("attention_pair_bias.layer_norm_a", "attention", *_NORM),
        "attention_pair_bias.linear_z": "pair",
    },
    heads="attention_pair_bias.mha.no_heads",
    arrange=_layer,
    sample=lambda module, widths: {**_token_sample(module, widths), "s": dense(2, 1, 5, widths.condition)},
)
_ATOMS = _LAYER._replace(
    name="OpenFold 3's atom layer",
    roles={**_COMMON, **adaptive("attention_pair_bias.layer_norm_a_q", "attention", *_NORM)},
    arrange=_atoms,
    sample=_atom_sample,
    finish=lambda module, given, y: out_of_windows(given, y),
    resized=with_windows,
    probed=_without_padding,
    key_parts=("attention_pair_bias.layer_norm_a_k", "attention_pair_bias.linear_z"),
    shared=(
        "pad",
        "arange",
        "int",
        "long",
        "relu",
        "where",
        "gt",
        "lt",
        "ge",
        "or",
        "invert",
        "clamp",
        "gather",
        "masked_fill",
    ),
)

_ATOM_ROLES = {
    **_ATOMS.roles,
    **adaptive("attention_pair_bias.layer_norm_a_k", "key", *_NORM),
    "attention_pair_bias.linear_z": "pair",
}
_DIFFUSION = (_LAYER, _ATOMS, denoiser_of(_LAYER.roles, _ATOM_ROLES), SAMPLER)
MODEL = Model(
    tuple(each.recogniser() for each in (*_BLOCKS, _STACK, *_MSA_LAYERS, _ATTENTION, *_DIFFUSION)),
    (
        KernelFlag("use_cueq_triangle_kernels", cuequivariance=True, in_place="ignored"),
        KernelFlag("use_cuequivariance_multiplicative_update", cuequivariance=True, in_place="new tensor"),
        KernelFlag("use_cuequivariance_attention", cuequivariance=True),
        KernelFlag("use_deepspeed_evo_attention"),
        KernelFlag("use_triton_triangle_kernels"),
        KernelFlag("use_memory_efficient_kernel"),
        KernelFlag("use_lma"),
        KernelFlag("use_softmax_kernel"),
        KernelFlag("ckpt_chunk_size", None),
    ),
    heavy_layers=("OuterProductMean", "PairWeightedAveraging", "AttentionPairBias", "DiffusionTransformerBlock"),
)
