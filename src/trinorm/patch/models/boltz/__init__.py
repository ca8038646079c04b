"""Boltz 1 and 2, with their descendants boltz-community and BoltzGen."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.patch.call import Inputs
from trinorm.patch.layers.alignment import AlignmentLayer
from trinorm.patch.layers.msa_block import MsaBlock
from trinorm.patch.layers.pair_block import COLUMNS, ROWS, TRIANGLES, PairBlock, Steps, shared_along
from trinorm.patch.layers.pair_stack import PairStack
from trinorm.patch.layers.sampler import Sampler
from trinorm.patch.layers.single_layer import Length, SingleLayer, adaptive, under, with_tokens
from trinorm.patch.layers.stack_layer import StackLayer, pair_masks
from trinorm.patch.models.boltz.denoiser import denoisers_of
from trinorm.patch.models.boltz.loop import SAMPLER
from trinorm.patch.models.boltz.templates import TEMPLATES
from trinorm.patch.models.boltz.whole import BOLTZ_2
from trinorm.patch.models.model import Model
from trinorm.patch.proof.form import Blank, dense
from trinorm.patch.recipe import Shapes
from trinorm.patch.signature import KernelFlag

# Pair blocks


def _noise(steps: Steps, x: Tensor, shared: int) -> Tensor:
    """A number for each whole line. It is drawn at a rate of zero too, or the diffusion's noise would change."""
    return torch.rand([*shared_along(x, shared)[:-1], 1], dtype=steps.next_draws_dtype(), device=x.device)


def _kept(noise: Tensor, rate: float) -> Tensor | None:
    return (noise >= rate) / (1 - rate) if rate else None


def _kept_by_boltzgen(noise: Tensor, rate: float) -> Tensor:
    """Even at a rate of zero it drops a line whose noise is zero, as one in 256 is in bf16."""
    return (noise > rate) / (1.0 - rate)


def _triangles(steps: Steps, z: Tensor, mask: Any, rate: float, kept: Any = _kept) -> Tensor:
    for name in TRIANGLES:
        z = steps.add(name, z, mask, kept(_noise(steps, z, ROWS if name == "tri_att_end" else COLUMNS), rate))
    return z


def _pairs(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any, kept: Any = _kept) -> Tensor:
    return steps.add("transition_z", _triangles(steps, z, mask, block.dropout if block.training else 0, kept), None)


def _boltz_1(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    s, z = given["s"], _pairs(block, steps, given, z, mask)
    if block.no_update_s:
        return s, z
    s = s + block.attention(s, z, given["mask"])
    return s + block.transition_s(s), z


def _single_track(block: Any, s: Tensor, z: Tensor, mask: Tensor, **flags: Any) -> Tensor:
    normalized = block.pre_norm_s(s)
    s = s + block.attention(s=normalized, z=z, mask=mask, k_in=normalized, **flags)
    return block.s_post_norm(s + block.transition_s(s))  # type: ignore[no-any-return]


def _boltz_2(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any, kept: Any = _kept) -> tuple[Tensor, Tensor]:
    z = _pairs(block, steps, given, z, mask, kept)
    if given.get("use_flash_attn"):
        return _single_track(block, given["s"], z, given["mask"], use_flash_attn=True), z
    # boltz-community, which has that flag, leaves autocast on any device.
    with torch.autocast(z.device.type if "use_flash_attn" in given else "cuda", enabled=False):
        return _single_track(block, given["s"].float(), z.float(), given["mask"].float()), z


def _boltzgen_pairs(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> Tensor:
    return _pairs(block, steps, given, z, mask, _kept_by_boltzgen)


def _boltzgen(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    return _boltz_2(block, steps, given, z, mask, _kept_by_boltzgen)


_PAIRS = PairBlock(
    "Boltz",
    {"z": "pair", "pair_mask": "pair_mask"},
    _pairs,
    (*TRIANGLES, "transition_z"),
    shared=("rand", "ge", "gt"),
    idle=(("ge", (0,)),),
)
_BOLTZ_2 = _PAIRS._replace(
    inputs={"s": "single", "z": "pair", "mask": "mask", "pair_mask": "pair_mask"}, forward=_boltz_2
)
_BLOCKS = (
    _PAIRS,
    _BOLTZ_2,
    _BOLTZ_2._replace(forward=_boltz_1),
    _PAIRS._replace(name="BoltzGen", forward=_boltzgen_pairs),
    _BOLTZ_2._replace(name="BoltzGen", forward=_boltzgen),
)


def _draw(steps: Steps, z: Tensor) -> None:
    for name in TRIANGLES:
        _noise(steps, z, ROWS if name == "tri_att_end" else COLUMNS)


def _masks(given: Inputs) -> dict[str, Tensor | None]:
    return pair_masks(given["pair_mask"]) | ({"single_attention": _kept_keys(given["mask"])} if "s" in given else {})


_LAYER = StackLayer(_PAIRS, _masks, draw=_draw)
_STACK_LAYERS = (
    _LAYER._replace(block=_BOLTZ_2, single=("attention", "transition_s", "pre_norm_s"), single_in_fp32=True),
    _LAYER._replace(block=_BLOCKS[2], single=("attention", "transition_s")),
    _LAYER,
)
_STACKS = tuple(PairStack("layers", each) for each in _STACK_LAYERS)


# MSA layers


def _exchange(block: Any, steps: Any, given: Inputs, z: Tensor, mask: Any, kept: Any = _kept) -> tuple[Tensor, Tensor]:
    scale = kept(_noise(steps, given["m"], COLUMNS), block.msa_dropout if block.training else 0)
    m = steps.update_alignment(given["m"], z, mask, given["chunk_heads_pwa"], scale=scale)
    return steps.update_pairs(m, z, given["msa_mask"], given["chunk_size_outer_product"]), m


def _boltz_1_msa(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    z, m = _exchange(block, steps, given, z, mask)
    return steps.add("z_transition", _triangles(steps, z, mask, block.z_dropout if block.training else 0), None), m


def _boltz_2_msa(block: Any, steps: Any, given: Inputs, z: Tensor, mask: Any, kept: Any = _kept) -> Any:
    z, m = _exchange(block, steps, given, z, mask, kept)
    flags = {name: given[name] for name in ("use_kernels", "use_flash_attn") if name in given}
    return steps.pass_on(block.pairformer_layer, z, mask, given["chunk_size_tri_attn"], **flags), m


def _boltzgen_msa(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> Any:
    return _boltz_2_msa(block, steps, given, z, mask, _kept_by_boltzgen)


_MSA = _PAIRS._replace(inputs={"z": "pair", "m": "msa", "token_mask": "pair_mask", "msa_mask": "msa_mask"}, steps=())
_MSA_LAYERS: tuple[AlignmentLayer | MsaBlock, ...] = (
    AlignmentLayer(
        "Boltz",
        ("m", "mask"),
        {"norm": "norm", "proj_a": "left", "proj_b": "right", "proj_o": "out"},
        lambda module: {},
        counts_in_steps=64,
    ),
    AlignmentLayer(
        "Boltz",
        ("m", "z", "mask"),
        {
            "norm_m": "norm",
            "proj_m": "value",
            "proj_g": "gate",
            "norm_z": "pair_norm",
            "proj_z": "pair",
            "proj_o": "out",
        },
        lambda module: {"mask_penalty": float(module.inf)},
    ),
    *(
        MsaBlock(pairs, "outer_product_mean", "pair_weighted_averaging", "msa_transition")
        for pairs in (
            _MSA._replace(forward=_boltz_1_msa, steps=(*TRIANGLES, "z_transition")),
            _MSA._replace(forward=_boltz_2_msa),
            _MSA._replace(name="BoltzGen", forward=_boltzgen_msa),
        )
    ),
)


# Attention with a pair bias, and diffusion layers


def _kept_keys(mask: Tensor) -> Tensor:
    """It adds `1e6 * (mask - 1)`, which keeps the keys with a row's largest entry, and leaves their logits."""
    return mask >= mask.amax(-1, keepdim=True)


def _by_sample(inputs: dict[str, Any], samples: Any) -> dict[str, Any] | None:
    """Its batches hold each structure's samples in turn."""
    pair, mask = inputs["pair"], inputs["mask"]
    if pair is None or mask is None or (inputs["x"].dim(), pair.dim(), mask.dim()) != (3, 4, 2):
        return None
    inputs["mask"] = _kept_keys(mask)
    if samples == 1:
        return inputs
    others = {name: tensor for name, tensor in inputs.items() if name != "pair" and tensor is not None}
    if any(len(tensor) != samples * len(pair) for tensor in others.values()):
        return None
    return {**{name: tensor.unflatten(0, (-1, samples)) for name, tensor in others.items()}, "pair": pair.unsqueeze(1)}


def _without_samples(module: Any, given: Inputs, y: Tensor) -> Tensor:
    return y if given["multiplicity"] == 1 else y.flatten(0, 1)


def _attention(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    keys = None if given.get("k_in") is given["s"] else given.get("k_in")
    return _by_sample({"x": given["s"], "pair": given["z"], "mask": given["mask"], "keys": keys}, given["multiplicity"])


def _adapted(a: Tensor, s: Tensor, weights: dict[str, Tensor], eps: float) -> Tensor:
    """The first adaptive norm, in half the host time of the module's own."""
    s = torch.layer_norm(s, s.shape[-1:], weights["attention_condition_weight"], None, eps, False)
    # A weight with an adapter comes in fp32.
    maps = [weights[f"attention_{name}"] for name in ("scale_weight", "scale_bias", "shift_weight")]
    scale_weight, scale_bias, shift_weight = (each if each.dtype is s.dtype else each.to(s.dtype) for each in maps)
    standardized = torch.layer_norm(a, a.shape[-1:], None, None, eps, False)
    return torch.addcmul(F.linear(s, shift_weight), F.linear(s, scale_weight, scale_bias).sigmoid(), standardized)


def _layer(module: Any, given: Inputs, weights: dict[str, Tensor]) -> dict[str, Any] | None:
    a, s, mask, to_keys = given["a"], given["s"], given["mask"], given["to_keys"]
    inputs = {"x": a, "condition": s, "pair": given["bias"], "mask": mask}
    if to_keys is not None and mask is not None:
        # The function is the caller's, so nothing is assumed about the windows that it makes.
        inputs |= {
            "keys": to_keys(_adapted(a, s, weights, module.adaln.a_norm.eps)),
            "mask": to_keys(mask.unsqueeze(-1)).squeeze(-1),
        }
    return _by_sample(inputs, given["multiplicity"])


def _some_keys(count: int, rows: Tensor) -> Tensor:
    others = torch.cat([rows[1:], rows[:1]])
    return torch.cat([rows, *[others] * (count // rows.shape[1])], 1)[:, :count]


def _with_some_windows(given: Inputs) -> Inputs:
    if given["to_keys"] is None or given["bias"] is None:
        return given
    return {**given, "to_keys": functools.partial(_some_keys, given["bias"].shape[-2])}


def _resized_layer(arguments: Inputs, length: Length) -> Shapes:
    if arguments["to_keys"] is None or arguments["multiplicity"] != 1:
        return with_tokens(arguments, length)
    return {
        name: (length(each.shape[0]), *each.shape[1:]) for name, each in arguments.items() if isinstance(each, Blank)
    }


_MAPS = {"proj_q": "query", "proj_k": "key", "proj_v": "value", "proj_g": "gate", "proj_o": "out"}
_NORM = ("s_norm", "s_scale", "s_bias")
_SAMPLES = {"mask": dense(4, 5), "multiplicity": 2}

_ATTENTION = SingleLayer(
    "Boltz's attention with pair bias",
    ("s", "z", "mask", "k_in", "multiplicity"),
    {**_MAPS, "proj_z.0": "pair_norm", "proj_z.1": "pair"},
    "num_heads",
    _attention,
    lambda module, w: {"s": dense(4, 3, w.x), "z": dense(2, 3, 5, w.pair), "k_in": dense(4, 5, w.x), **_SAMPLES},
    _without_samples,
)
_LAYERS = (
    _ATTENTION,
    _ATTENTION._replace(
        inputs=("s", "z", "mask", "multiplicity"),
        roles={**_ATTENTION.roles, "norm_s": "norm"},
        sample=lambda module, w: {"s": dense(4, 5, w.x), "z": dense(2, 5, 5, w.pair), **_SAMPLES},
    ),
    SingleLayer(
        "Boltz's diffusion layer",
        ("a", "s", "bias", "mask", "to_keys", "multiplicity"),
        {
            **adaptive("adaln", "attention", *_NORM),
            **under("pair_bias_attn", _MAPS),
            "output_projection.0": "attention_opening",
            **adaptive("transition.adaln", "transition", *_NORM),
            **under("transition", {"swish_gate.0": "up activated", "a_to_b": "third", "b_to_a": "down"}),
            "transition.output_projection.0": "transition_opening",
        },
        "pair_bias_attn.num_heads",
        _layer,
        lambda module, w: {
            "a": dense(4, 5, w.x),
            "s": dense(4, 5, w.condition),
            "bias": dense(2, 5, 5, w.pair),
            **_SAMPLES,
        },
        lambda module, given, y: module.post_lnorm(_without_samples(module, given, y)),
        resized=_resized_layer,
        probed=_with_some_windows,
        called=("post_lnorm",),
    ),
)

_SAMPLING = (*denoisers_of(_LAYERS[-1].roles), SAMPLER, Sampler("BoltzGen", "sample", "score_model"))
MODEL = Model(
    (*(each.recogniser() for each in (*_BLOCKS, *_STACKS, *_MSA_LAYERS, *_LAYERS, *_SAMPLING, BOLTZ_2)), TEMPLATES),
    (
        *(KernelFlag(name, cuequivariance=True) for name in ("use_kernels", "use_cuequiv_mul", "use_cuequiv_attn")),
        KernelFlag("conditioning_cache", None),
        KernelFlag("_inference_cache", None),
    ),
    heavy_layers=(
        "OuterProductMean",
        "PairWeightedAveraging",
        "AttentionPairBias",
        "DiffusionTransformerLayer",
        "MiniTriangularUpdate",
    ),
)
