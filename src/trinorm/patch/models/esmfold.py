"""ESMFold and ESMFold2, as in transformers."""

from typing import Any

import torch
from torch import Tensor

from trinorm.patch.call import Inputs
from trinorm.patch.layers.alignment import AlignmentLayer
from trinorm.patch.layers.msa_block import MsaBlock
from trinorm.patch.layers.pair_block import COLUMNS, ROWS, TRIANGLES, UPDATES, PairBlock, Steps
from trinorm.patch.models.model import Model


def _esmfold(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    s, bias = given["sequence_state"], block.pair_to_sequence(z)
    s = block.mlp_seq(s + block.drop(block.seq_attention(block.layernorm_1(s), mask=given["mask"], bias=bias)[0]))
    z = z + block.sequence_to_pair(s)
    for name, (layer, dim) in zip(TRIANGLES, [(block.row_drop, COLUMNS), (block.col_drop, ROWS)] * 2, strict=True):
        z = steps.add(name, z, mask, steps.drawn_by(layer, z, dim))
    return s, block.mlp_pair(z)


def _esmfold_2(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> Any:
    for name in UPDATES:
        z = steps.add(name, z, mask)
    return block.pair_transition(z)


_BLOCKS = (
    PairBlock(
        "ESMFold",
        {"sequence_state": "single", "pairwise_state": "pair", "mask": "mask"},
        _esmfold,
        TRIANGLES,
        dropouts=("row_drop", "col_drop"),
        single_width=lambda block: block.layernorm_1.weight.numel(),
        results={
            "seq_attention": lambda s, given: (s, None),
            "sequence_to_pair": lambda s, given: given["pairwise_state"],
        },
    ),
    PairBlock("ESMFold2", {"pair_states": "pair", "pair_attention_mask": "pair_mask"}, _esmfold_2, UPDATES),
)


def _esmfold_2_msa(block: Any, steps: Any, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    m = given["msa_states"]
    z = steps.update_pairs(m, z, given["msa_attention_mask"])
    if block.updates_msa:
        m = steps.update_alignment(m, z, mask)
    return m, _esmfold_2(block, steps, given, z, mask)


_MSA_LAYERS = (
    AlignmentLayer(
        "ESMFold2",
        ("msa_states", "msa_attention_mask"),
        {"norm": "norm", "input_proj": "left right", "output_proj": "out"},
        lambda module: {"divide_bias": True},
        tokens_first=True,
    ),
    AlignmentLayer(
        "ESMFold2",
        ("msa_states", "pair_states", "pair_attention_mask"),
        {
            **{"norm_single": "norm", "v_proj": "value", "gate_proj": "gate", "o_proj": "out"},
            **{"bias_norm": "pair_norm", "bias_proj": "pair"},
        },
        lambda module: {},
        tokens_first=True,
        mask_dtype=torch.bool,
        operations=("invert", "masked_fill"),
    ),
    MsaBlock(
        PairBlock(
            "ESMFold2",
            {
                **{"msa_states": "msa", "pair_states": "pair"},
                **{"msa_attention_mask": "msa_mask", "pair_attention_mask": "pair_mask"},
            },
            _esmfold_2_msa,
            UPDATES,
        ),
        "outer_product_mean",
        "msa_pair_weighted_averaging",
        "msa_transition",
    ),
)

MODEL = Model(
    tuple(each.recogniser() for each in (*_BLOCKS, *_MSA_LAYERS)),
    heavy_layers=("EsmFoldSelfAttention", "EsmFold2DiffusionLayer"),
)
