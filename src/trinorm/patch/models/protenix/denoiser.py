"""Protenix's denoiser, as its inference calls it: on one structure, with the pairs' conditioning made beforehand."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.denoiser.reference import gathered
from trinorm.patch.call import OTHER_SHAPES, Declined, Inputs
from trinorm.patch.layers.denoiser import Denoiser, Features, shared_level
from trinorm.patch.layers.sampler import Sampler
from trinorm.patch.layers.single_layer import Length, adaptive, under
from trinorm.patch.proof.terms import Terms
from trinorm.patch.recipe import Shapes

_CACHED = ("s_inputs", "s_trunk", "pair_z", "p_lm", "c_l")
# It passes these on, and then has no use for them.
_IDLE = ("relp", "ref_pos", "ref_charge", "ref_mask", "ref_atom_name_chars", "ref_element", "d_lm", "v_lm", "pad_info")
_OPERATIONS = frozenset({"log", "lt", "scatter_add", "unfold", "conv2d"})
_OF_THE_TRUNK = ("layernorm_s", "linear_no_bias_s")
_OF_ATOMS = (*_OF_THE_TRUNK, "linear_no_bias_cl", "linear_no_bias_cm", "small_mlp")


def denoiser_of(layer_roles: Mapping[str, str]) -> Denoiser:
    keys = adaptive("attention_pair_bias.layernorm_kv", "key", "layernorm_s", "linear_s", "linear_nobias_s")
    noise = {"fourier_embedding": "fourier", "layernorm_n": "noise_norm", "linear_no_bias_n": "noise"}
    encoder = {"linear_no_bias_r": "position", "linear_no_bias_q": "pool"}
    decoder = {"linear_no_bias_a": "spread", "layernorm_q": "update_norm", "linear_no_bias_out": "update"}
    maps = {"linear_no_bias_a": "activated", "linear_no_bias_b": "up", "linear_no_bias": "down"}
    atoms = "atom_attention_{}.atom_transformer.diffusion_transformer.blocks."
    return Denoiser(
        "Protenix",
        ("r_noisy", "t_hat_noise_level", "input_feature_dict", "s_inputs", "s_trunk", "z_trunk", *_CACHED[2:]),
        {
            **under("diffusion_conditioning", noise),
            **under("atom_attention_encoder", encoder),
            **{"layernorm_s": "single_norm", "linear_no_bias_s": "single", "layernorm_a": "spread_norm"},
            **under("atom_attention_decoder", decoder),
        },
        (
            *(f"diffusion_conditioning.{name}" for name in _OF_THE_TRUNK),
            *(f"atom_attention_encoder.{name}" for name in _OF_ATOMS),
        ),
        {
            "conditioning": ("diffusion_conditioning.transition_s", {"layernorm1": "norm", **maps}),
            "transformer": ("diffusion_transformer.blocks.", layer_roles),
            **{group: (atoms.format(group), {**layer_roles, **keys}) for group in ("encoder", "decoder")},
        },
        "atom_attention_encoder.n_queries",
        lambda given: [given["input_feature_dict"]["atom_to_token_idx"], *(given[name] for name in _CACHED)],
        _changing,
        _fixed,
        lambda module, given, y: y[0],
        _probed,
        _resized,
        "t_hat_noise_level",
        method="f_forward",
        objection=_objection,
        passed_on=lambda a, s, z, **flags: (a.clone(), s, z),
        options={"chains_keys": True},
        terms=lambda module, given: Terms(_OPERATIONS, (module.diffusion_conditioning.sigma_data, 4)),
    )


def _objection(given: Inputs) -> Declined | None:
    if not all(isinstance(given[name], Tensor) for name in ("r_noisy", *_CACHED)):
        return Declined("its pairs' conditioning is not made beforehand, so its layers run singly")
    return None if [given[name].dim() for name in ("r_noisy", *_CACHED)] == [3, 2, 2, 3, 5, 2] else OTHER_SHAPES


def _changing(module: Any, given: Inputs) -> tuple[Tensor, Tensor] | Declined:
    if isinstance(sigma := shared_level(given["t_hat_noise_level"][None]), Declined):
        return sigma
    return given["r_noisy"][None], torch.log(sigma / module.diffusion_conditioning.sigma_data) / 4


def _fixed(module: Any, given: Inputs) -> Any:
    tokens, (_, windows, queries, count, _) = given["input_feature_dict"]["atom_to_token_idx"], given["p_lm"].shape
    atoms, s_trunk = len(given["c_l"]), given["s_trunk"]
    if tokens.shape != (atoms,) or tokens.dtype != torch.int64 or tokens.device != s_trunk.device:
        return OTHER_SHAPES
    if not bool(((tokens >= 0) & (tokens < len(s_trunk))).all()):
        return Declined("an atom has no token")
    encoder, conditioning = module.atom_attention_encoder, module.diffusion_conditioning
    c = (given["c_l"] + encoder.linear_no_bias_s(encoder.layernorm_s(s_trunk))[tokens])[None]
    atom = torch.arange(windows * queries, device=c.device).view(1, windows, queries)
    keys = atom[..., :1] + torch.arange(count, device=c.device) - (count - queries) // 2
    of_queries, of_keys = (gathered(c.relu(), index.flatten(1)).view(*index.shape, -1) for index in (atom, keys))
    pair = given["p_lm"] + encoder.linear_no_bias_cl(of_queries)[:, :, :, None]
    pair = pair + encoder.linear_no_bias_cm(of_keys)[:, :, None]
    pair = pair + encoder.small_mlp(pair)
    single = conditioning.layernorm_s(torch.cat([s_trunk, given["s_inputs"]], -1))
    return {
        **{"encoder": pair, "transformer": given["pair_z"][None], "decoder": pair},
        "single": conditioning.linear_no_bias_s(single)[None],
        **{"atoms": c, "atom_condition": c, "atom_tokens": tokens[None].int(), "window_keys": keys.int()},
        "window_mask": (keys >= 0) & (keys < atoms),
    }


def _probed(twin: Any, given: Inputs) -> Inputs:
    """Its tokens differ in their number of atoms."""
    (atoms, _), tokens, device = given["c_l"].shape, len(given["s_trunk"]), given["c_l"].device
    index = (torch.arange(atoms) ** 2 * tokens // atoms**2).to(device)
    return {**given, "input_feature_dict": Features(dict.fromkeys(_IDLE), atom_to_token_idx=index)}


def _resized(arguments: Inputs, length: Length, window: int) -> Shapes:
    x, s_inputs, s_trunk, z, p, c = (arguments[name].shape for name in ("r_noisy", *_CACHED))
    tokens, windows = length(z[0]), length(p[1])
    atoms = c[0] - (p[1] - windows) * window
    shapes = (tokens, s_inputs[1]), (tokens, s_trunk[1]), (tokens, tokens, z[2]), (1, windows, *p[2:]), (atoms, c[1])
    return {"r_noisy": (x[0], atoms, 3), **dict(zip(_CACHED, shapes, strict=True))}


SAMPLER = Sampler("Protenix", "sample_diffusion", "diffusion_module")
