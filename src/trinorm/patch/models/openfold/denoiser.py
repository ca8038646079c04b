"""OpenFold 3's denoiser. It embeds its features anew in each step, so its own code does that once for ours."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trinorm.patch import state
from trinorm.patch.call import OTHER_SHAPES, Declined, Inputs
from trinorm.patch.layers.denoiser import Denoiser, Features
from trinorm.patch.layers.sampler import Sampler
from trinorm.patch.layers.single_layer import Length, under
from trinorm.patch.proof.probe import Probe
from trinorm.patch.proof.shapes import tensors_in
from trinorm.patch.proof.terms import Terms
from trinorm.patch.recipe import Shapes

_TRUNK = ("si_input", "si_trunk", "zij_trunk")
_NUMBERINGS = ("residue_index", "token_index", "asym_id", "entity_id", "sym_id")
_MASKS = ("token_mask", "atom_mask")
_REFERENCE = ("ref_mask", "ref_charge", "ref_pos", "ref_element", "ref_atom_name_chars")
_FEATURES = (*_NUMBERINGS, *_MASKS, *_REFERENCE, "num_atoms_per_token", "atom_to_token_index", "ref_space_uid")
_TRANSFORMERS = {
    "encoder": "atom_attn_enc.atom_transformer",
    "transformer": "diffusion_transformer",
    "decoder": "atom_attn_dec.atom_transformer",
}
_OF_THE_TRUNK = ("layer_norm_z", "linear_z", "transition_z", "layer_norm_s", "linear_s")
_OF_ATOMS = ("ref_atom_feature_embedder", "noisy_position_embedder", "linear_l", "linear_m", "pair_mlp")


def denoiser_of(token_roles: Mapping[str, str], atom_roles: Mapping[str, str]) -> Denoiser:
    noise = {"fourier_emb": "fourier", "layer_norm_n": "noise_norm", "linear_n": "noise"}
    transition = {"layer_norm": "norm", "swiglu.linear_a": "activated", "swiglu.linear_b": "up", "linear_out": "down"}
    roles = {"encoder": atom_roles, "transformer": token_roles, "decoder": atom_roles}
    return Denoiser(
        "OpenFold 3",
        ("batch", "xl_noisy", *_MASKS, "t", *_TRUNK, "use_conditioning"),
        {
            **under("diffusion_conditioning", noise),
            **under("atom_attn_enc", {"noisy_position_embedder.linear_r": "position", "linear_q.0": "pool"}),
            **{"layer_norm_s": "single_norm", "linear_s": "single", "layer_norm_a": "spread_norm"},
            **under("atom_attn_dec", {"linear_q_in": "spread", "layer_norm": "update_norm", "linear_q_out": "update"}),
        },
        (
            *(f"diffusion_conditioning.{name}" for name in _OF_THE_TRUNK),
            *(f"atom_attn_enc.{name}" for name in _OF_ATOMS),
            *(f"{path}.layer_norm_z" for path in _TRANSFORMERS.values()),
        ),
        {
            "conditioning": ("diffusion_conditioning.transition_s.", transition),
            **{group: (f"{path}.blocks.", roles[group]) for group, path in _TRANSFORMERS.items()},
        },
        "atom_attn_enc.n_query",
        lambda given: [*map(given.get, (*_TRUNK, *_MASKS)), *map(given["batch"].get, (*_FEATURES, "cyclic_mask"))],
        _changing,
        _fixed,
        _finish,
        _probed,
        _resized,
        "t",
        objection=_objection,
        options={"count_eps": 1e-9},
        terms=_terms,
    )


def wants_fp32_attention(given: Inputs, x: Tensor, precision: str | None) -> Declined | None:
    """The kernels have one dtype for all of a layer's products."""
    if not given.get("use_high_precision_attention") or precision is not None:
        return None
    device_type = "cuda" if x.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
    is_narrow = dtype in (torch.bfloat16, torch.float16)
    return Declined("it is asked for fp32 attention among 16-bit products") if is_narrow else None


def _objection(given: Inputs) -> Declined | None:
    if not given["use_conditioning"]:
        return Declined("it is asked to ignore the trunk")
    x, t, z = (given[name] for name in ("xl_noisy", "t", "zij_trunk"))
    fits = all(isinstance(each, Tensor) for each in (x, t, z)) and (x.dim(), t.dim(), z.dim()) == (4, 0, 5)
    return None if fits and z.shape[:2] == (len(x), 1) else OTHER_SHAPES


def _changing(module: Any, given: Inputs) -> tuple[Tensor, Tensor]:
    x, t = given["xl_noisy"], given["t"]
    level = torch.log(t / module.diffusion_conditioning.sigma_data) / 4
    return x * (given["atom_mask"][..., None] / torch.sqrt(t**2 + module.sigma_data**2)), level.expand(len(x))


def _finish(module: Any, given: Inputs, y: Tensor) -> Tensor:
    t, sigma = given["t"], module.sigma_data
    scale = sigma / torch.sqrt(t**2 + sigma**2)
    return torch.addcmul(scale * given["xl_noisy"], t, y) * (scale * given["atom_mask"][..., None])


def _fixed(module: Any, given: Inputs) -> Any:
    x, encoder, conditioning = given["xl_noisy"], module.atom_attn_enc, module.diffusion_conditioning
    if declined := wants_fp32_attention(given, x, state.options_of(module).get("precision")):
        return declined
    if isinstance(inputs := _indices(given, encoder.n_query, encoder.n_key), Declined):
        return inputs
    # Not with this step's level and coordinates, so that a proof sees if what is kept depends on them.
    passed = {name: given[name] for name in ("batch", *_TRUNK, "use_conditioning", "chunk_size")}
    _, z = conditioning(t=x.new_ones(()), **passed)
    atoms, condition, pair = encoder.get_atom_reps(given["batch"], torch.zeros_like(x[:, :1]), given["si_trunk"], z)
    single = conditioning.layer_norm_s(torch.cat([given["si_trunk"], given["si_input"]], -1))
    inputs |= {"single": conditioning.linear_s(single), "atoms": atoms, "atom_condition": condition}
    for group, path in _TRANSFORMERS.items():
        inputs[group] = module.get_submodule(path).layer_norm_z(z if group == "transformer" else pair)
    return {name: each[:, 0] for name, each in inputs.items()}


def _indices(given: Inputs, queries: int, count: int) -> dict[str, Tensor] | Declined:
    batch, x = given["batch"], given["xl_noisy"]
    mask, atom = batch["token_mask"], torch.arange(x.shape[2], device=x.device)
    if mask.shape != given["zij_trunk"].shape[:3] or batch["atom_mask"].shape != (len(x), 1, len(atom)):
        return OTHER_SHAPES
    # It finds an atom's token by these counts on the way out, and by an index on the way in.
    ends = (batch["num_atoms_per_token"] * mask.int()).cumsum(-1)
    tokens, is_real = torch.searchsorted(ends, atom.repeat(len(x), 1, 1), right=True), atom < ends[..., -1:]
    agrees = (mask == (mask != 0)).all() & ((tokens == batch["atom_to_token_index"]) | ~is_real).all()
    for each, expected in (given["token_mask"], mask), (given["atom_mask"], is_real), (batch["atom_mask"], is_real):
        agrees &= (each == expected).all()
    if not bool(agrees):
        return Declined("its masks and its atoms' tokens do not agree")
    # A window is centred on its queries, or else starts with the first atom, or else ends with the last.
    first, real = atom[::queries, None] + queries // 2 + -count // 2, ends[..., -1:, None]
    keys = torch.where(first < 0, 0, first.minimum(real - count)) + torch.arange(count, device=x.device)
    windows = {"window_keys": keys.int(), "window_mask": (keys >= 0) & (keys < real)}
    return {"mask": mask != 0, "atom_tokens": tokens.int(), **windows}


def _terms(module: Any, given: Inputs) -> Terms:
    sigma, queries = module.sigma_data, module.atom_attn_enc.n_query
    return Terms(
        frozenset({"log", "arange", "gather", "masked_fill", "scatter_add"}),
        (sigma, sigma**2, 4, queries, queries // 2),
        lengths={"number of tokens": given["zij_trunk"].shape[2]},
        shared=frozenset({"arcsinh", "eq", "and", "abs", "argmin", "one_hot"}),
        features=tensors_in(given["batch"]),
        on_features=frozenset({"int", "long", "where", "gt", "lt", "ge", "or", "clamp", "max"}),
    )


def _probed(twin: Any, given: Inputs) -> Inputs:
    """Tokens differ in their number of atoms, and the last is padding. So are the later structures' last atoms."""
    like, embedder = given["xl_noisy"], twin.atom_attn_enc.ref_atom_feature_embedder
    (batch, _, atoms, _), tokens, probe = like.shape, given["zij_trunk"].shape[2], Probe(torch.device("cpu"), 3)
    atom, token = (torch.arange(count).repeat(batch, 1, 1) for count in (atoms, tokens))
    is_real, real_tokens = atom < max(atoms - 3, 1), max(tokens - 1, 1)
    is_real[0], index = True, atom * atom * real_tokens // atoms**2
    entries = {name: token // (1 + rank) for rank, name in enumerate(_NUMBERINGS)}
    entries |= {"atom_mask": is_real.to(like.dtype), "atom_to_token_index": index, "ref_space_uid": index}
    elements, letters = embedder.linear_ref_element.in_features, embedder.linear_ref_atom_chars.in_features
    for name, width in zip(_REFERENCE, [(), (), (3,), (elements,), (1, letters)], strict=True):
        shape = (*atom.shape, *width)
        entries[name] = like.new_empty(shape) if like.is_meta else probe.normal(shape).to(like.dtype)
    entries = {name: each.to(like.device) for name, each in entries.items()}
    # These two set the shape of a result, so they have values even beside meta tensors.
    counts = torch.zeros_like(token).scatter_add_(-1, index, is_real.long())
    for name, each in {"token_mask": (token < real_tokens).to(like.dtype), "num_atoms_per_token": counts}.items():
        entries[name] = each if like.is_meta else each.to(like.device)
    # It would time trial runs, and keep the result.
    vars(twin.diffusion_conditioning)["chunk_size_tuner"] = None
    masks = {name: entries[name].to(like.device, copy=True) for name in _MASKS}
    return {**given, **masks, "batch": Features(entries, cyclic_mask=None)}


def _resized(arguments: Inputs, length: Length, window: int) -> Shapes:
    (batch, samples, atoms, _), (*_, tokens, width) = arguments["xl_noisy"].shape, arguments["zij_trunk"].shape
    tokens, windows = length(tokens), -(-atoms // window)
    atoms -= (windows - length(windows)) * window
    shapes: Shapes = {name: (batch, 1, tokens, arguments[name].shape[-1]) for name in _TRUNK[:2]}
    shapes |= {"zij_trunk": (batch, 1, tokens, tokens, width), "xl_noisy": (batch, samples, atoms, 3)}
    return {**shapes, "token_mask": (batch, 1, tokens), "atom_mask": (batch, 1, atoms)}


SAMPLER = Sampler("OpenFold 3", "_sample_rollout", "diffusion_module")
