"""The operator that programs exported by a5b6474 have for a diffusion layer, and for attention with a pair bias.

It has no companion for gradients: a call that needed them was exported as plain operations around `biased_attention`.
"""

from typing import Any

import torch

from trinorm.ops.diffusion_transformer.api import DIFFUSION_TRANSFORMER
from trinorm.ops.pair_bias_attention.api import PAIR_BIAS_ATTENTION
from trinorm.runtime.torch.tie import tie

_HALF = ("condition_weight", "scale_weight", "shift_weight", "opening_weight", "scale_bias", "opening_bias")
_INPUTS = (
    *("x", "pair", "mask", "condition", "keys", "update_mask"),
    *("query_weight", "key_weight", "value_weight", "gate_weight", "query_bias", "out_weight"),
    *(f"{half}_{name}" for half in ("attention", "transition") for name in _HALF),
    *("activated_weight", "up_weight", "down_weight", "norm_weight", "norm_bias"),
    *("pair_norm_weight", "pair_norm_bias", "pair_weight", "third_weight"),
)
_OPTIONS = "int heads, float eps, str arithmetic, ScalarType out_dtype, bool training"


def _forward(*arguments: Any) -> Any:
    inputs = dict(zip(_INPUTS, arguments, strict=False))
    operation = PAIR_BIAS_ATTENTION if inputs["condition"] is None else DIFFUSION_TRANSFORMER
    options = operation.options(*arguments[len(_INPUTS) : -1])
    return tie(operation)([inputs[name] for name in operation.inputs], options)[0]


_library = torch.library.Library("trinorm", "FRAGMENT")
_name = _library.define(f"single_layer_forward(Tensor? {', Tensor? '.join(_INPUTS)}, {_OPTIONS}) -> Tensor")
_library.impl(_name, _forward, "CompositeImplicitAutograd")
