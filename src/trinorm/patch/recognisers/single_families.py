"""Where each model keeps the weights of a single layer, and how its calls become the operation's inputs."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.patch.probe import Inputs, Probe


class Widths(NamedTuple):
    x: int
    condition: int
    pair: int


class Family(NamedTuple):
    name: str
    inputs: tuple[str, ...]  # the forward's first arguments
    switches: tuple[str, ...]
    # Each part's path, with the roles of equal blocks of its rows.
    roles: Mapping[str, str]
    heads: str  # the path of their number
    # From the module, its arguments and its weights by role, to the operation's other inputs. None if it cannot serve.
    arrange: Callable[[Any, Inputs, dict[str, Tensor]], dict[str, Any] | None]
    # Arguments for a probe, once for each path through the forward. The first is as the model gives them.
    draw: Callable[[Any, Probe, Widths], list[dict[str, Any]]]
    # From the module, its arguments and the operation's result, to the forward's.
    finish: Callable[[Any, Inputs, Tensor], Any] = lambda module, given, y: y


def _under(parent: str, roles: Mapping[str, str]) -> dict[str, str]:
    return {f"{parent}.{path}": role for path, role in roles.items()}


def _adaptive(parent: str, half: str, *paths: str) -> dict[str, str]:
    return _under(parent, dict(zip(paths, (f"{half}_condition", f"{half}_scale", f"{half}_shift"), strict=True)))


def _rows(probe: Probe, *shape: int) -> Tensor:
    return probe.rows(shape[:-1], shape[-1:], (-3, 1)).requires_grad_()


def _in_windows(rows: Tensor, length: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, -rows.shape[-2] % length)).unflatten(-2, (-1, length))


def _out_of_windows(given: Inputs, y: Tensor) -> Tensor:
    return y.flatten(-3, -2)[..., : given["a"].shape[-2], :]


# Boltz


def _boltz_samples(inputs: dict[str, Any], samples: Any) -> dict[str, Any] | None:
    """Its batches hold each structure's samples in turn."""
    pair = inputs["pair"]
    if pair is None or inputs["mask"] is None or (inputs["x"].dim(), pair.dim(), inputs["mask"].dim()) != (3, 4, 2):
        return None
    if samples == 1:
        return inputs
    others = {name: tensor for name, tensor in inputs.items() if name != "pair" and tensor is not None}
    if any(len(tensor) != samples * len(pair) for tensor in others.values()):
        return None
    return {**{name: tensor.unflatten(0, (-1, samples)) for name, tensor in others.items()}, "pair": pair.unsqueeze(1)}


def _boltz_attention(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    keys = None if given.get("k_in") is given["s"] else given.get("k_in")
    inputs = {"x": given["s"], "pair": given["z"], "mask": given["mask"], "keys": keys}
    return _boltz_samples(inputs, given["multiplicity"])


def _draw_boltz_attention(module: Any, probe: Probe, widths: Widths) -> list[dict[str, Any]]:
    tensors = {"s": _rows(probe, 4, 3, widths.x), "z": _rows(probe, 2, 3, 5, widths.pair)}
    return [{**tensors, "mask": probe.switches(4, 5), "k_in": _rows(probe, 4, 5, widths.x), "multiplicity": 2}]


def _draw_boltz_1_attention(module: Any, probe: Probe, widths: Widths) -> list[dict[str, Any]]:
    tensors = {"s": _rows(probe, 4, 3, widths.x), "z": _rows(probe, 2, 3, 3, widths.pair)}
    return [{**tensors, "mask": probe.switches(4, 3), "multiplicity": 2}]


def _adapted(a: Tensor, s: Tensor, weights: dict[str, Tensor], eps: float) -> Tensor:
    """The first adaptive norm, in half the host time of the module's own."""
    s = torch.layer_norm(s, s.shape[-1:], weights["attention_condition_weight"], None, eps, False)
    scale = F.linear(s, weights["attention_scale_weight"], weights["attention_scale_bias"]).sigmoid()
    standardized = torch.layer_norm(a, a.shape[-1:], None, None, eps, False)
    return torch.addcmul(F.linear(s, weights["attention_shift_weight"]), scale, standardized)


def _boltz_layer(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    a, s, mask, to_keys = given["a"], given["s"], given["mask"], given["to_keys"]
    inputs = {"x": a, "condition": s, "pair": given["bias"], "mask": mask}
    if to_keys is not None and mask is not None:
        # The function is the caller's, so nothing is assumed about the windows that it makes.
        inputs |= {
            "keys": to_keys(_adapted(a, s, weights, module.adaln.a_norm.eps)),
            "mask": to_keys(mask.unsqueeze(-1)).squeeze(-1),
        }
    return _boltz_samples(inputs, given["multiplicity"])


def _draw_boltz_layer(module: Any, probe: Probe, widths: Widths) -> list[dict[str, Any]]:
    def to_keys(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.roll(1, 0)], 1)

    rows = {"a": _rows(probe, 4, 3, widths.x), "s": _rows(probe, 4, 3, widths.condition)}
    return [
        {**rows, "bias": _rows(probe, 2, 3, 3, widths.pair), "mask": probe.switches(4, 3), "multiplicity": 2},
        {**rows, "bias": _rows(probe, 4, 3, 6, widths.pair), "mask": probe.switches(4, 3), "to_keys": to_keys},
    ]


def _without_samples(given: Inputs, y: Tensor) -> Tensor:
    return y if given["multiplicity"] == 1 else y.flatten(0, 1)


_BOLTZ_MAPS = {"proj_q": "query", "proj_k": "key", "proj_v": "value", "proj_g": "gate", "proj_o": "out"}
_BOLTZ_NORM = ("s_norm", "s_scale", "s_bias")

_BOLTZ_ATTENTION = Family(
    "Boltz's attention with pair bias",
    ("s", "z", "mask", "k_in", "multiplicity"),
    (),
    {**_BOLTZ_MAPS, "proj_z.0": "pair_norm", "proj_z.1": "pair"},
    "num_heads",
    _boltz_attention,
    _draw_boltz_attention,
    lambda module, given, y: _without_samples(given, y),
)
_BOLTZ_1_ATTENTION = _BOLTZ_ATTENTION._replace(
    inputs=("s", "z", "mask", "multiplicity"),
    roles={**_BOLTZ_ATTENTION.roles, "norm_s": "norm"},
    draw=_draw_boltz_1_attention,
)
_BOLTZ_LAYER = Family(
    "Boltz's diffusion layer",
    ("a", "s", "bias", "mask", "to_keys", "multiplicity"),
    (),
    {
        **_adaptive("adaln", "attention", *_BOLTZ_NORM),
        **_under("pair_bias_attn", _BOLTZ_MAPS),
        "output_projection.0": "attention_opening",
        **_adaptive("transition.adaln", "transition", *_BOLTZ_NORM),
        **_under("transition", {"swish_gate.0": "up activated", "a_to_b": "third", "b_to_a": "down"}),
        "transition.output_projection.0": "transition_opening",
    },
    "pair_bias_attn.num_heads",
    _boltz_layer,
    _draw_boltz_layer,
    lambda module, given, y: module.post_lnorm(_without_samples(given, y)),
)


# OpenFold 3


def _openfold_attention(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    return {"x": given["a"], "pair": given["z"], "mask": given["mask"]}


def _draw_openfold_attention(module: Any, probe: Probe, widths: Widths) -> list[dict[str, Any]]:
    tensors = {"a": _rows(probe, 2, 2, 3, widths.x), "z": _rows(probe, 2, 1, 3, 3, widths.pair)}
    return [{**tensors, "mask": probe.switches(2, 1, 3)}, tensors]


def _openfold_layer(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    inputs = {"x": given["a"], "condition": given["s"], "pair": given["z"], "mask": given["mask"]}
    return {**inputs, "update_mask": given["mask"] if given["_mask_trans"] else None}


def _draw_openfold_layer(module: Any, probe: Probe, widths: Widths) -> list[dict[str, Any]]:
    masked = {**_draw_openfold_attention(module, probe, widths)[0], "s": _rows(probe, 2, 1, 3, widths.condition)}
    return [masked, {**masked, "_mask_trans": False}]


def _openfold_atoms(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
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
        "update_mask": _in_windows(mask.unsqueeze(-1), attention.n_query)[..., 0] if given["_mask_trans"] else None,
    }


def _draw_openfold_atoms(module: Any, probe: Probe, widths: Widths) -> list[dict[str, Any]]:
    attention = module.attention_pair_bias
    atoms = 2 * attention.n_query - 1
    inputs = {
        "a": _rows(probe, 1, 2, atoms, widths.x),
        "s": _rows(probe, 1, 1, atoms, widths.condition),
        "z": _rows(probe, 1, 1, 2, attention.n_query, attention.n_key, attention.linear_z.in_features),
        "mask": torch.ones(1, 1, atoms, device=probe.device),
    }
    # A padded query has a bias of -1e9 at all its keys, so its result is nothing but rounding.
    return [inputs, {**inputs, "_mask_trans": False}]


_OPENFOLD_MAPS = {f"linear_{role[0]}": role for role in ("query", "key", "value", "gate", "out")}
_OPENFOLD_NORM = ("layer_norm_s", "linear_g", "linear_s")
_OPENFOLD_SWITCHES = ("use_high_precision_attention", "_mask_trans")
_OPENFOLD_COMMON = {
    **_under("attention_pair_bias", {**_under("mha", _OPENFOLD_MAPS), "linear_ada_out": "attention_opening"}),
    **_adaptive("conditioned_transition.layer_norm", "transition", *_OPENFOLD_NORM),
    **_under("conditioned_transition.swiglu", {"linear_a": "activated", "linear_b": "up"}),
    **_under("conditioned_transition", {"linear_out": "down", "linear_g": "transition_opening"}),
}

_OPENFOLD_ATTENTION = Family(
    "OpenFold 3's attention with pair bias",
    ("a", "z", "mask"),
    _OPENFOLD_SWITCHES,
    {**_under("mha", _OPENFOLD_MAPS), "layer_norm_a": "norm", "layer_norm_z": "pair_norm", "linear_z": "pair"},
    "mha.no_heads",
    _openfold_attention,
    _draw_openfold_attention,
)
_OPENFOLD_LAYER = Family(
    "OpenFold 3's diffusion layer",
    ("a", "s", "z", "mask"),
    _OPENFOLD_SWITCHES,
    {
        **_OPENFOLD_COMMON,
        **_adaptive("attention_pair_bias.layer_norm_a", "attention", *_OPENFOLD_NORM),
        "attention_pair_bias.linear_z": "pair",
    },
    "attention_pair_bias.mha.no_heads",
    _openfold_layer,
    _draw_openfold_layer,
)
_OPENFOLD_ATOMS = _OPENFOLD_LAYER._replace(
    name="OpenFold 3's atom layer",
    roles={**_OPENFOLD_COMMON, **_adaptive("attention_pair_bias.layer_norm_a_q", "attention", *_OPENFOLD_NORM)},
    arrange=_openfold_atoms,
    draw=_draw_openfold_atoms,
    finish=lambda module, given, y: _out_of_windows(given, y),
)


# Protenix


def _protenix_tokens(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    a, pair = given["a"], given["z"]
    if given["n_queries"] or pair is None or pair.dim() != a.dim() + 1:
        return None
    if given["enable_efficient_fusion"]:
        # The pairs come normalized, but for the norm's weight, and with their channels first.
        weights["pair_weight"] = weights["pair_weight"] * weights.pop("pair_norm_weight")
        weights.pop("pair_norm_bias", None)
        pair = pair.movedim(-3, -1)
    return {"x": a, "pair": pair, "condition": given["s"] if "up_weight" in weights else None}


def _draw_protenix_tokens(module: Any, probe: Probe, widths: Widths) -> list[dict[str, Any]]:
    s = _rows(probe, 1, 3, widths.condition) if widths.condition else None
    rows = {"a": _rows(probe, 2, 3, widths.x), "s": s}
    fused = {"z": _rows(probe, 1, widths.pair, 3, 3), "enable_efficient_fusion": True}
    return [{**rows, "z": _rows(probe, 1, 3, 3, widths.pair)}, {**rows, **fused}]


def _protenix_atoms(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    attention, a, s, pair = module.attention_pair_bias, given["a"], given["s"], given["z"]
    queries, keys, atoms = given["n_queries"], given["n_keys"], a.shape[-2]
    if not (queries and keys) or keys < queries or queries % 2 or keys % 2 or pair is None or pair.dim() != a.dim() + 2:
        return None
    padding = ((keys - queries) // 2, (keys - queries) // 2 + -atoms % queries)
    normalized = attention.layernorm_kv(a=attention.layernorm_a(a=a, s=s), s=s)
    return {
        "x": _in_windows(a, queries),
        "condition": _in_windows(s, queries),
        "keys": F.pad(normalized, (0, 0, *padding)).unfold(-2, keys, queries).mT,
        "pair": pair,
        "mask": F.pad(a.new_ones(atoms), padding).unfold(0, keys, queries),
    }


def _draw_protenix_atoms(module: Any, probe: Probe, widths: Widths) -> list[dict[str, Any]]:
    rows = {"a": _rows(probe, 2, 11, widths.x), "s": _rows(probe, 1, 11, widths.condition)}
    return [{**rows, "z": _rows(probe, 1, 3, 4, 8, widths.pair), "n_queries": 4, "n_keys": 8}]


_PROTENIX_ATTENTION_ROLES = {
    **_under("attention", _OPENFOLD_MAPS),
    "layernorm_z": "pair_norm",
    "linear_nobias_z": "pair",
}
_PROTENIX_NORM = ("layernorm_s", "linear_s", "linear_nobias_s")
_PROTENIX_MAPS = {"linear_nobias_a1": "activated", "linear_nobias_a2": "up", "linear_nobias_b": "down"}

_PROTENIX_ATTENTION = Family(
    "Protenix's attention with pair bias",
    ("a", "s", "z", "n_queries", "n_keys"),
    ("inplace_safe", "enable_efficient_fusion"),
    {**_PROTENIX_ATTENTION_ROLES, "layernorm_a": "norm"},
    "n_heads",
    _protenix_tokens,
    _draw_protenix_tokens,
)
_PROTENIX_LAYER = _PROTENIX_ATTENTION._replace(
    name="Protenix's diffusion layer",
    roles={
        **_under("attention_pair_bias", {**_PROTENIX_ATTENTION_ROLES, "linear_a_last": "attention_opening"}),
        **_adaptive("attention_pair_bias.layernorm_a", "attention", *_PROTENIX_NORM),
        **_adaptive("conditioned_transition_block.adaln", "transition", *_PROTENIX_NORM),
        **_under("conditioned_transition_block", {**_PROTENIX_MAPS, "linear_s": "transition_opening"}),
    },
    finish=lambda module, given, y: (y, given["s"], given["z"]),
)
_PROTENIX_ATOMS = _PROTENIX_LAYER._replace(
    name="Protenix's atom layer",
    arrange=_protenix_atoms,
    draw=_draw_protenix_atoms,
    finish=lambda module, given, y: (_out_of_windows(given, y), given["s"], given["z"]),
)

FAMILIES = (
    *(_BOLTZ_ATTENTION, _BOLTZ_1_ATTENTION, _BOLTZ_LAYER),
    *(_OPENFOLD_ATTENTION, _OPENFOLD_LAYER, _OPENFOLD_ATOMS),
    *(_PROTENIX_ATTENTION, _PROTENIX_LAYER, _PROTENIX_ATOMS),
)
