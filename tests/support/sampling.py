"""Tiny samplers of the folding models' real code, and what their trunks would pass them."""

import functools
import importlib.util
import sys
import types

import numpy
import torch
import torch.nn.functional as F

from support.folding import load
from support.patching import randomized

QUERIES, KEYS, SINGLE, ATOM, HEADS = 8, 16, 8, 16, 2
UNSTEERED = {"fk_steering": False, "physical_guidance_update": False, "contact_guidance_update": True}


def boltz_class():
    # Only a loss uses that package, so the sampler is tested where it is missing too.
    if "einx" not in sys.modules and importlib.util.find_spec("einx") is None:
        sys.modules["einx"] = types.ModuleType("einx")
    return load("boltz.model.modules.diffusionv2").AtomDiffusion


def boltz_sampler(device, cls=None, layers=2, **sizes):
    sizes |= {"token_s": SINGLE, "atom_s": ATOM, "dim_fourier": 8, "token_transformer_depth": layers}
    sizes |= {"atoms_per_window_queries": QUERIES, "atoms_per_window_keys": KEYS}
    sizes |= {f"{part}_heads": HEADS for part in ("atom_encoder", "token_transformer", "atom_decoder")}
    sizes |= {"atom_encoder_depth": 1, "atom_decoder_depth": 1, "conditioning_transition_layers": layers}
    torch.manual_seed(0)
    cls = cls or boltz_class()
    return randomized(cls(sizes, num_sampling_steps=3, alignment_reverse_diff=True)).to(device).eval()


def boltz_arguments(device, *structures, layers=2):
    """Each structure is given by its tokens' numbers of atoms. They are padded to the largest."""
    encoders, generator = load("boltz.model.modules.encodersv2"), torch.Generator().manual_seed(1)
    batch, tokens, windows = len(structures), max(map(len, structures)), -(-max(map(sum, structures)) // QUERIES)
    atoms, members = windows * QUERIES, []
    for counts in structures:
        own = F.one_hot(torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)), tokens)
        members.append(F.pad(own, (0, 0, 0, atoms - len(own))).to(device))

    def normal(*shape):
        return torch.randn(batch, *shape, generator=generator).to(device)

    members, matrix = torch.stack(members), encoders.get_indexing_matrix(windows, QUERIES, KEYS, device)
    feats = {"atom_to_token": members, "atom_pad_mask": members.sum(2).float(), "ref_pos": normal(atoms, 3)}
    feats |= {"token_pad_mask": members.any(1).float(), "contact_thresholds": normal(0)}
    feats |= {"contact_pair_index": normal(2, 0).long(), "contact_union_index": normal(0).long()}
    feats |= {"contact_negation_mask": normal(0).bool(), "pdb_id": ["tiny"]}
    conditioning = {
        **{name: normal(atoms, ATOM) for name in "qc"},
        **{f"atom_{part}_bias": normal(windows, QUERIES, KEYS, HEADS) for part in ("enc", "dec")},
        "token_trans_bias": normal(tokens, tokens, layers * HEADS).bfloat16(),
        "to_keys": functools.partial(encoders.single_to_keys, indexing_matrix=matrix, W=QUERIES, H=KEYS),
    }
    singles = {name: normal(tokens, SINGLE) for name in ("s_trunk", "s_inputs")}
    given = {"feats": feats, "diffusion_conditioning": conditioning, "steering_args": UNSTEERED | {"num_gd_steps": 2}}
    return {"atom_mask": feats["atom_pad_mask"], **singles, **given}


def seeded(sample, arguments, **more):
    """The coordinates, and the next random number."""
    torch.manual_seed(5)
    numpy.random.seed(5)
    with torch.inference_mode():
        coordinates = sample(**arguments | more)
    coordinates = coordinates["sample_atom_coords"] if isinstance(coordinates, dict) else coordinates
    return coordinates, torch.rand(1, device=coordinates.device)


def protenix_sampler(device):
    """Its real denoiser and loop, under the method by which its model calls them."""
    loop, modules = load("protenix.model.generator").sample_diffusion, load("protenix.model.modules.diffusion")

    class Protenix(torch.nn.Module):
        def __init__(self):
            super().__init__()
            widths = {"c_atom": ATOM, "c_atompair": 4, "c_token": 24, "c_s": SINGLE, "c_z": 6, "c_s_inputs": 5}
            atoms, tokens = ({"n_blocks": count, "n_heads": HEADS} for count in (1, 2))
            self.diffusion_module = modules.DiffusionModule(
                **widths, atom_encoder=atoms, transformer=tokens, atom_decoder=atoms
            )

        def sample_diffusion(self, **kwargs):
            return {"sample_atom_coords": loop(self.diffusion_module, **kwargs)}

    torch.manual_seed(0)
    return randomized(Protenix()).to(device).eval()


def protenix_arguments(device, counts):
    tokens, atoms, generator = len(counts), sum(counts), torch.Generator().manual_seed(1)
    shapes = {"s_inputs": (tokens, 5), "s_trunk": (tokens, SINGLE), "pair_z": (tokens, tokens, 6)}
    shapes |= {"p_lm": (1, -(-atoms // 32), 32, 128, 4), "c_l": (atoms, ATOM)}
    names = "relp ref_pos ref_charge ref_mask ref_atom_name_chars ref_element d_lm v_lm pad_info"
    index = torch.arange(tokens).repeat_interleave(torch.tensor(counts)).to(device)
    return {
        **{name: torch.randn(shape, generator=generator).to(device) for name, shape in shapes.items()},
        "input_feature_dict": {**dict.fromkeys(names.split()), "atom_to_token_idx": index},
        "noise_schedule": torch.tensor([200.0, 10, 0.5, 0], device=device),
        "z_trunk": None,
    }


def openfold3_sampler(device):
    layers, config = load("openfold3.core.model.structure.diffusion_module"), load("ml_collections").ConfigDict
    trunk, blocks = {"c_s": SINGLE, "c_z": 6}, {"no_heads": HEADS, "no_blocks": 1, "n_transition": 2, "inf": 1e9}
    atoms = {"c_atom": ATOM, "c_atom_pair": 4, "c_token": 24, "c_hidden": 8, "n_query": QUERIES, "n_key": KEYS} | blocks
    positions = {"max_relative_idx": 32, "max_relative_chain": 2, "tune_chunk_size": True}
    sizes = {
        "diffusion_module": {"c_s": SINGLE, "c_token": 24, "sigma_data": 16},
        "diffusion_conditioning": {**trunk, "c_s_input": 5, "c_fourier_emb": 8, "sigma_data": 16, **positions},
        "atom_attn_enc": {**trunk, **atoms, "c_atom_ref": {"element": 3, "name_chars": 8}},
        "diffusion_transformer": {**trunk, **blocks, "c_a": 24, "c_hidden": 12, "n_query": None, "n_key": None},
        "atom_attn_dec": atoms,
    }
    sizes["diffusion_transformer"]["no_blocks"] = 2
    torch.manual_seed(0)
    return (
        randomized(layers.SampleDiffusion(0.8, 1.0, 1.003, 1.5, layers.DiffusionModule(config(sizes))))
        .to(device)
        .eval()
    )


def openfold3_arguments(device, *structures):
    batch, tokens, atoms = len(structures), max(map(len, structures)), max(map(sum, structures))
    counts = torch.tensor([each + [0] * (tokens - len(each)) for each in structures])[:, None]
    index = torch.stack([F.pad(torch.repeat_interleave(each[0]), (0, atoms - each.sum())) for each in counts])[:, None]
    token, generator = torch.arange(tokens).repeat(batch, 1, 1), torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(batch, 1, *shape, generator=generator).to(device)

    features = dict.fromkeys(("asym_id", "entity_id", "sym_id"), token // 4)
    features |= {"residue_index": token, "token_index": token, "cyclic_mask": token < 0}
    features |= {"num_atoms_per_token": counts, "atom_to_token_index": index, "ref_space_uid": index}
    features |= {"token_mask": (counts > 0).float(), "atom_mask": (torch.arange(atoms) < counts.sum(-1, True)).float()}
    features |= {"ref_pos": normal(atoms, 3), "ref_charge": normal(atoms), "ref_mask": normal(atoms) > 0}
    features |= {"ref_element": normal(atoms, 3), "ref_atom_name_chars": normal(atoms, 4, 2)}
    return {
        "batch": {name: each.to(device) for name, each in features.items()},
        **{"si_input": normal(tokens, 5), "si_trunk": normal(tokens, SINGLE), "zij_trunk": normal(tokens, tokens, 6)},
        "noise_schedule": torch.tensor([200.0, 10, 0.5, 0], device=device),
        **{"no_rollout_samples": 3, "chunk_size": 4, "use_high_precision_attention": True},
    }
