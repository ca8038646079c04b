"""All the steps of Boltz-2's sampler, with random weights, called as a prediction calls it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import trinorm
from trinorm.bench.case import Case, Contest, Draw, Scale, Suite, WithShortRun, relative_error
from trinorm.bench.limits import tf32
from trinorm.bench.suites.boltz_model import FULL, TINY, features, own_random_state, random_model

_MOST_PARALLEL = 5
# The trunk only makes the sampler's arguments, so one layer of each kind will do.
_DEPTHS = {"pairformer_args": "num_blocks", "msa_args": "msa_blocks"}
_SHALLOW_TRUNK = FULL | {name: FULL[name] | {depth: 1} for name, depth in _DEPTHS.items()}


class _Reached(Exception):
    pass


@torch.inference_mode()
def _arguments_of(owner: Any, method: str, predict: Callable[[], Any]) -> dict[str, Any]:
    """Those with which a prediction calls this method. It ends there."""
    with mock.patch.object(owner, method, side_effect=_Reached) as spy, contextlib.suppress(_Reached):
        predict()
    return {name: each for name, each in spy.call_args.kwargs.items() if name != "num_sampling_steps"}


def sampler_arguments(model: Any, tokens: int, samples: int) -> dict[str, Any]:
    """After one pass of the trunk. As in `boltz predict`, contact guidance is on, with no constraint to follow."""
    draw = Draw(model.device)
    batch = features(tokens, 1, draw)
    predict = partial(model, batch, diffusion_samples=samples, max_parallel_samples=_MOST_PARALLEL)
    with own_random_state(draw.device), torch.autocast("cuda", torch.bfloat16, enabled=draw.device.type == "cuda"):
        return _arguments_of(model.structure_module, "sample", predict)


def sampled(sample: Callable[..., Any], arguments: Mapping[str, Any], steps: int) -> Any:
    with own_random_state(arguments["s_trunk"].device), torch.inference_mode(), tf32(False):
        torch.manual_seed(0)
        return sample(**arguments, num_sampling_steps=steps)["sample_atom_coords"]


def bioir_model(boltz: Any) -> Any:
    """BioNeMo Inference Runtime's, with its defaults and the same weights."""
    from bionemo_ir.models.boltz2 import Boltz2, modeling
    from boltz.data import const

    # What the published checkpoint has beyond these weights is zero here, or a copy, so the function is the same.
    weights = {name: each.cpu() for name, each in boltz.state_dict().items()}
    for prefix in ("", "confidence_module."):
        weights[f"{prefix}token_bonds_type.weight"] = torch.zeros(len(const.bond_types) + 1, 128)
    tables = {"method": (const.num_method_types, 384), "modified": (2, 384), "cyclic": (384, 1), "mol_type": (4, 384)}
    weights |= {f"input_embedder.{name}_conditioning_init.weight": torch.zeros(each) for name, each in tables.items()}
    for head in ("confidence_module.confidence_heads.to_pae", "confidence_module.confidence_heads.to_pde"):
        joint = weights.pop(f"{head}_logits.weight")
        weights |= {f"{head}_{kind}_logits.weight": joint for kind in ("intra", "inter")}
    config = Boltz2.get_pretrained_config("boltz-2").model_copy(deep=True)
    config.trunk.pairformer.num_blocks = len(boltz.pairformer_module.layers)
    config.trunk.msa_module.msa_blocks = len(boltz.msa_module.layers)
    config.trunk.use_templates_v2, config.fix_sym_check, config.confidence_module.fix_sym_check = True, False, False
    with own_random_state(boltz.device), mock.patch.object(modeling, "load_weights_from_hubs", return_value=weights):
        return Boltz2(config=config).cuda().eval()


def bioir_batch(feats: Mapping[str, Any]) -> dict[str, Any]:
    batch = {**feats, **dict.fromkeys(("method_feature", "modified"), torch.zeros_like(feats["token_index"]))}
    return batch | {"type_bonds": feats["token_bonds"][..., 0].long(), "frames_idx": feats["frames_idx"][:, None]}


def bioir_arguments(model: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of its sampler, from its own trunk."""
    batch = bioir_batch(arguments["feats"])
    predict = partial(model, batch, recycling_steps=0, diffusion_samples=arguments["multiplicity"], sampling_seed=0)
    return _arguments_of(model.diffusion_sampler, "forward", predict)


class _Models:
    """Each is built once for all cases."""

    def __init__(self, sizes: Mapping[str, Any]) -> None:
        self.boltz = cache(partial(random_model, sizes))
        self.bioir = cache(lambda device: bioir_model(self.boltz(device)))
        self.patched = cache(self._patched)

    def _patched(self, device: torch.device, precision: str | None) -> Any:
        trinorm.patch(own := copy.deepcopy(self.boltz(device).structure_module), precision=precision)
        return own


def _contest(device: torch.device, *, models: _Models, tokens: int, samples: int, steps: int) -> Contest:
    model, short = models.boltz(device), min(steps, 10)
    arguments, unpatched = sampler_arguments(model, tokens, samples), model.structure_module.sample
    expected = sampled(unpatched, arguments, short)

    def runs(sample: Any, arguments: Mapping[str, Any]) -> WithShortRun:
        return WithShortRun(partial(sampled, sample, arguments, short), partial(sampled, sample, arguments, steps))

    def patched(precision: str | None = None) -> WithShortRun:
        own = runs(models.patched(device, precision).sample, arguments)
        # A loop is proved for its number of steps.
        own.call()
        return own

    def bioir() -> WithShortRun:
        """Its random numbers are its own, so only the size of its structures can be compared."""
        own = runs(models.bioir(device).diffusion_sampler, bioir_arguments(models.bioir(device), arguments))
        own.short()
        return own._replace(short=lambda: own.short().float().std(-2).norm())

    def errors(result: Tensor) -> dict[str, float]:
        if result.dim():
            return {"coordinates": relative_error(result, expected)}
        return {"radius": relative_error(result, expected.std(-2).norm())}

    contenders: dict[str, Any] = {"trinorm bfloat16": partial(patched, "bfloat16"), "trinorm": patched, "BioIR": bioir}
    return Contest(contenders, errors, tolerance=0.1)


def _cases(scale: Scale) -> Iterator[Case]:
    models, steps = (_Models(TINY), 2) if scale == "tiny" else (_Models(_SHALLOW_TRUNK), 200)
    full = (384, 1), (1024, 1), (384, 5), (1024, 5), (601, 3)
    for tokens, samples in {"full": full, "quick": full[:1], "tiny": ((3, 1),)}[scale]:
        build = partial(_contest, models=models, tokens=tokens, samples=samples, steps=steps)
        yield Case(f"{tokens} tokens" + f", {samples} samples" * (samples > 1), build, clocks=("wall",))


SUITE = Suite("The 200 steps of Boltz-2's sampler", _cases, plots=())
