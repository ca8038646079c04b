"""Boltz-2's sampler, for a prediction that nothing steers. No step of this loop waits for the device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.nn.children import has_global_hooks, is_intercepted
from trinorm.ops.reverse_step.api import Draws
from trinorm.patch import state
from trinorm.patch.call import NOT_PLAIN, Declined, Inputs
from trinorm.patch.layers.sampler import Sampler
from trinorm.patch.layers.sampling import Sampling
from trinorm.patch.proof.loops import Kinks, Loop
from trinorm.patch.proof.terms import NORMS, Terms
from trinorm.runtime.sizes import ceil_div

_OWN = ("atom_mask", "num_sampling_steps", "multiplicity", "max_parallel_samples", "steering_args")
# The features that say that nothing steers it.
_CONTACTS = ("contact_pair_index", "contact_union_index", "contact_negation_mask", "contact_thresholds")
_STEERING = (*_CONTACTS, "template_force", "template_mask_cb")
_USUAL_GROUP = 5
_FEWEST_ATOMS = 4  # for one best alignment


def _objection(module: Any, given: Inputs) -> Declined | None:
    mask, feats, steering = given["atom_mask"], given.get("feats"), given.get("steering_args") or {}
    if type(mask) is not Tensor or type(feats) is not dict or type(steering) is not dict:
        return NOT_PLAIN
    if steering.get("fk_steering") or steering.get("physical_guidance_update"):
        return Declined("it is steered by potentials")
    if steering.get("contact_guidance_update"):
        contacts, forced = feats.get("contact_pair_index"), feats.get("template_force")
        if (contacts is not None and contacts.numel()) or (forced is not None and bool(forced.any())):
            return Declined("it is steered by a constraint or a forced template")
    if mask.dim() != 2 or len(mask) != 1:
        return Declined("its batch has several structures")
    if module.training:
        return Declined("it is in training")
    if int(mask.count_nonzero()) < _FEWEST_ATOMS:
        return Declined("it has too few atoms for one best alignment")
    return None


def _schedule(module: Any, steps: int | None, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The first noise level; each step's scale and level for the denoiser; and the factors before and after each."""
    sigmas = module.sample_schedule(steps)
    levels, gammas = sigmas.tolist(), torch.where(sigmas > module.gamma_min, module.gamma_0, 0.0).tolist()
    raised = [sigma * (1 + gamma) for sigma, gamma in zip(levels, gammas[1:], strict=False)]
    spreads = [math.sqrt(module.noise_scale**2 * (t**2 - sigma**2)) for t, sigma in zip(raised, levels, strict=False)]
    strides = [module.step_scale * (sigma - t) / t for t, sigma in zip(raised, levels[1:], strict=True)]
    t = torch.tensor(raised, device=device)
    factors = torch.tensor([[0, 0, *each] for each in zip([0, *strides], [*spreads, 0], strict=True)], device=device)
    factors[1:, 0], factors[1:, 1] = module.c_skip(t), module.c_out(t)
    return sigmas[0], module.c_in(t), module.c_noise(t), factors


def _sample(module: Any, given: Inputs, run: Sampling | None, step: Callable[..., Tensor]) -> dict[str, Any]:
    mask, samples, device = given["atom_mask"], given["multiplicity"], given["atom_mask"].device
    first, scales, levels, factors = _schedule(module, given["num_sampling_steps"], device)
    shape, weight, aligns = (samples, mask.shape[1], 3), mask[0].float().square(), bool(module.alignment_reverse_diff)
    # Boltz's own groups can be larger than it is told: its affinity model asks for one sample at a time, and runs five.
    most = given["max_parallel_samples"] or samples
    most = max(most, min(ceil_div(samples, samples % most + 1), _USUAL_GROUP))
    # Groups of one size need one prepared run.
    size = ceil_div(samples, ceil_div(samples, most))
    network, conditions = module.score_model, {name: each for name, each in given.items() if name not in _OWN}

    def drawn() -> Draws:
        quaternions, shifts = torch.randn((samples, 4), device=device), torch.randn((samples, 1, 3), device=device)
        return Draws(quaternions, shifts[:, 0], torch.randn(shape, device=device))

    def is_prepared() -> bool:
        if run:
            run.sealed = None if _is_hooked(network, device) else network
        return bool(run and run.prepared and run.module is run.sealed)

    def denoised(x: Tensor, level: Tensor) -> Any:
        if is_prepared() and run and run.prepared:
            state.calls_of(network)[run.outcome] += 1
            return run.prepared(x[None], level)[0][0]
        return network(r_noisy=x, times=level.repeat(len(x)), multiplicity=len(x), **conditions)

    x = step(first * torch.randn(shape, device=device), factors[0], None, weight, drawn(), aligns=aligns)
    for index in range(len(levels)):
        scaled, level = scales[index] * x, levels[index : index + 1]
        update = (
            denoised(scaled, level)
            if is_prepared()
            else torch.cat([denoised(each, level) for each in scaled.split(size)])
        )
        x = step(x, factors[index + 1], update, weight, drawn() if index + 1 < len(levels) else None, aligns=aligns)
    return {"sample_atom_coords": x, "diff_token_repr": None}


def _is_hooked(module: nn.Module, device: torch.device) -> bool:
    return has_global_hooks() or is_intercepted(module, device) or state.CHECK in vars(module)


def _probed(given: Inputs, steps: int | None, atoms: int | None) -> Inputs:
    feats, mask = given["feats"], given["atom_mask"]
    feats = feats | {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in feats.items() if name in _STEERING}
    mask = (torch.arange(atoms or mask.shape[1]) % 5 != 4).to(mask.dtype)[None]
    return {**given, "atom_mask": mask, "feats": feats, "num_sampling_steps": steps or given["num_sampling_steps"]}


def _terms(module: Any) -> tuple[Terms, Kinks]:
    smooth = NORMS | {"arange", "randn", "pad", "full", "eye", "repeat", "log", "einsum", "matmul", "mH", "detach"}
    bounds = {"gt": (module.gamma_min,), "lt": (0, _FEWEST_ATOMS), "le": (1e-15,), "clamp": (1e-20,)}
    kinks = {**bounds, "where": (0, module.gamma_0), "ne": (), "abs": ()}
    return Terms(frozenset({*smooth, *kinks, "set_grad_enabled", "item", "bool", "any", "linalg_svd", "det"})), kinks


SAMPLER = Sampler("Boltz", "sample", "score_model", Loop(_objection, _sample, _probed, _terms))
