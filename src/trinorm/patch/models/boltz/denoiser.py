"""The denoiser of Boltz-2, which its affinity model, boltz-community and BoltzGen share."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.denoiser.reference import gathered
from trinorm.patch.call import NOT_PLAIN, OTHER_SHAPES, Declined, Inputs
from trinorm.patch.layers.denoiser import Denoiser, Features, shared_level
from trinorm.patch.layers.single_layer import Length, under
from trinorm.patch.proof.probe import Probe
from trinorm.patch.proof.terms import Terms
from trinorm.patch.recipe import Shapes

_LISTS = {
    "encoder": "atom_attention_encoder.atom_encoder.diffusion_transformer.layers",
    "transformer": "token_transformer.layers",
    "decoder": "atom_attention_decoder.atom_decoder.diffusion_transformer.layers",
}
_BIASES = {"encoder": "atom_enc_bias", "transformer": "token_trans_bias", "decoder": "atom_dec_bias"}
_FEATURES = ("atom_to_token", "atom_pad_mask", "token_pad_mask")
_CONDITIONING = ("q", "c", *_BIASES.values())


def denoisers_of(layer_roles: Mapping[str, str]) -> tuple[Denoiser, Denoiser]:
    conditioner = {"fourier_embed.proj": "fourier", "norm_fourier": "noise_norm", "fourier_to_single": "noise"}
    decoder = {"atom_feat_to_atom_pos_update.0": "update_norm", "atom_feat_to_atom_pos_update.1": "update"}
    transition = {"norm": "norm", "fc1": "activated", "fc2": "up", "fc3": "down"}
    boltz = Denoiser(
        "Boltz",
        ("s_inputs", "s_trunk", "r_noisy", "times", "feats", "diffusion_conditioning", "multiplicity"),
        {
            **under("single_conditioner", conditioner),
            **under("atom_attention_encoder", {"r_to_q_trans": "position", "atom_to_token_trans.0": "pool"}),
            **{"s_to_a_linear.0": "single_norm", "s_to_a_linear.1": "single", "a_norm": "spread_norm"},
            **under("atom_attention_decoder", {"a_to_q_trans": "spread", **decoder}),
        },
        ("single_conditioner.norm_single", "single_conditioner.single_embed"),
        {
            "conditioning": ("single_conditioner.transitions.", transition),
            **{group: (f"{path}.", layer_roles) for group, path in _LISTS.items()},
        },
        "atoms_per_window_queries",
        _fixed_arguments,
        _changing,
        _fixed,
        lambda module, given, y: y.flatten(0, 1),
        _probed,
        _resized,
        "times",
        options={"count_eps": 1e-6},
        terms=lambda module, given: Terms(frozenset({"to bool", "unfold", "detach", "addmm"})),
    )
    boltzgen = boltz._replace(
        name="BoltzGen",
        # An empty list, which tells the two apart.
        fixed_parts=(*boltz.fixed_parts, "token_transformer_layers"),
        finish=_with_tokens,
        probed=_without_checkpoints,
        options={**boltz.options, "keeps_tokens": True},
    )
    return boltzgen, boltz


def _with_tokens(module: Any, given: Inputs, y: Tensor, tokens: Tensor) -> dict[str, Any]:
    return {"r_update": y.flatten(0, 1), "token_a": module.a_norm(tokens.flatten(0, 1)), "res_type": None}


def _without_checkpoints(twin: Any, given: Inputs) -> Inputs:
    """BoltzGen takes them without gradients too, where they do nothing."""
    for part in twin.modules():
        vars(part)["activation_checkpointing"] = False
    return _probed(twin, given)


def _entries(given: Inputs) -> dict[str, Any]:
    feats, conditioning = given["feats"], given["diffusion_conditioning"]
    return {name: feats[name] for name in _FEATURES} | {name: conditioning[name] for name in _CONDITIONING}


def _fixed_arguments(given: Inputs) -> list[Any]:
    return [given["s_inputs"], given["s_trunk"], given["diffusion_conditioning"]["to_keys"], *_entries(given).values()]


def _shapes(module: Any, given: Inputs) -> dict[str, tuple[int, ...]]:
    """Of the entries of its two dictionaries."""
    (batch, tokens, _), atoms = given["s_trunk"].shape, given["r_noisy"].shape[1]
    queries, keys = module.atoms_per_window_queries, module.atoms_per_window_keys
    rows = (batch, atoms, module.atom_attention_encoder.r_to_q_trans.out_features)
    shapes = {"atom_to_token": (batch, atoms, tokens), "atom_pad_mask": rows[:2], "token_pad_mask": (batch, tokens)}
    for group, name in _BIASES.items():
        pairs = (tokens, tokens) if group == "transformer" else (atoms // queries, queries, keys)
        layers = module.get_submodule(_LISTS[group])
        shapes[name] = (batch, *pairs, len(layers) * layers[0].pair_bias_attn.num_heads)
    return {**shapes, "q": rows, "c": rows}


def _changing(module: Any, given: Inputs) -> tuple[Tensor, Tensor] | Declined:
    x, times = (given[name].unflatten(0, (-1, given["multiplicity"])) for name in ("r_noisy", "times"))
    return level if isinstance(level := shared_level(times), Declined) else (x, level)


def _fixed(module: Any, given: Inputs) -> Any:
    entries = _entries(given)
    if any(type(each) is not Tensor or each.device != given["r_noisy"].device for each in entries.values()):
        return NOT_PLAIN
    if {name: each.shape for name, each in entries.items()} != _shapes(module, given):
        return OTHER_SHAPES
    members, atom_mask, mask = (entries[name] for name in _FEATURES)
    is_one_hot = ((members == 0) | (members == 1)).all() & (members.sum(-1) <= 1).all()
    if not bool(is_one_hot & ((atom_mask == 0) | (atom_mask == 1)).all()):
        return Declined("its atoms' tokens are not one-hot, or their mask is not binary")
    keys = _keys_of(given["diffusion_conditioning"]["to_keys"], entries["q"])
    if keys is None or keys.shape != entries["atom_enc_bias"][:, :, 0, :, 0].shape:
        return Declined("its windows' keys are not simply atoms")
    conditioner, (belongs, token) = module.single_conditioner, members.max(-1)
    single = conditioner.norm_single(torch.cat([given["s_trunk"], given["s_inputs"]], -1))
    return {
        **{group: entries[name] for group, name in _BIASES.items()},
        "single": conditioner.single_embed(single),
        # It adds `1e6 * (mask - 1)`, which keeps the keys with a row's largest entry.
        "mask": mask >= mask.amax(-1, keepdim=True),
        "atoms": entries["q"],
        "atom_condition": entries["c"],
        "atom_tokens": torch.where(belongs != 0, token, -1).int(),
        "window_keys": keys,
        "window_mask": gathered(atom_mask.float()[..., None], keys.flatten(1)).view(keys.shape) != 0,
    }


def _keys_of(to_keys: Any, q: Tensor) -> Tensor | None:
    """The atoms that this function puts into each window, or None if it does more than that.

    It multiplies by a matrix, perhaps in TF32, so it gets the atoms' numbers as digits.
    """
    number = torch.arange(1, q.shape[1] + 1, device=q.device)
    digits = [number % 256, number // 256 % 256, number // 65536, number * number % 251]
    marks = torch.stack(digits, -1).float().repeat(len(q), 1, 1)
    found = to_keys(marks)
    keys = (found[..., 0].int() + 256 * found[..., 1].int() + 65536 * found[..., 2].int() - 1).contiguous()
    return keys if torch.equal(gathered(marks, keys.flatten(1)), found.float().flatten(1, 2)) else None


def _centred_windows(queries: int, keys: int, rows: Tensor) -> Tensor:
    margin = (keys - queries) // 2
    return F.pad(rows, (0, 0, margin, margin)).unfold(1, keys, queries).mT.contiguous()


def _probed(twin: Any, given: Inputs) -> Inputs:
    """The last token and the last atoms are padding, and the other tokens differ in their number of atoms."""
    like, shapes = given["r_noisy"], _shapes(twin, given)
    if like.is_meta:
        entries = {name: like.new_empty(shape) for name, shape in shapes.items()}
    else:
        probe, (batch, atoms, tokens) = Probe(like.device, 3), shapes["atom_to_token"]
        atom, token = (torch.arange(count, device=like.device).repeat(batch, 1) for count in (atoms, tokens))
        is_real, real_tokens = atom < atoms - 3, max(tokens - 1, 1)
        members = (atom * atom * real_tokens // atoms**2)[..., None] == token[:, None]
        entries = dict(zip(_FEATURES, (members & is_real[..., None], is_real, token < real_tokens), strict=True))
        entries |= {name: probe.normal(shapes[name]) for name in _CONDITIONING}
        entries = {name: each.to(like.dtype) for name, each in entries.items()}
    to_keys = functools.partial(_centred_windows, twin.atoms_per_window_queries, twin.atoms_per_window_keys)
    feats = Features({name: entries[name] for name in _FEATURES}, ref_pos=like.new_zeros((*shapes["q"][:2], 3)))
    conditioning = Features({name: entries[name] for name in _CONDITIONING}, to_keys=to_keys)
    return {**given, "feats": feats, "diffusion_conditioning": conditioning}


def _resized(arguments: Inputs, length: Length, window: int) -> Shapes:
    (batch, tokens, _), (samples, atoms, _) = arguments["s_trunk"].shape, arguments["r_noisy"].shape
    singles = {name: (batch, length(tokens), arguments[name].shape[2]) for name in ("s_inputs", "s_trunk")}
    return {**singles, "r_noisy": (samples, length(atoms // window) * window, 3)}
