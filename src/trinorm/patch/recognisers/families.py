"""The pair block of each family of folding models, written as calls to `steps.add`. A probe decides if one fits."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trinorm.nn.children import is_dropping
from trinorm.patch.probe import Inputs


class Steps(Protocol):
    def add(
        self,
        name: str,
        z: Tensor,
        mask: Tensor | None,
        scale: Tensor | None = None,
        *,
        inplace: bool = False,
        transposed: bool = False,
        transpose_bias: bool = False,
    ) -> Tensor:
        """`z + scale * child(z, mask)`. If `transposed`, all three are so for this step, and then the result."""

    def dtype(self, name: str) -> torch.dtype:
        """Of this child's own result. Dropout's random numbers and its rounding depend on it."""


class Family(NamedTuple):
    name: str
    # The forward's tensors in order, each with its role: "pair", "single" or "msa", or one of their masks.
    inputs: dict[str, str]
    # From the block, its steps, its arguments, and the pair representation and mask that the steps take.
    forward: Callable[[Any, Steps, Inputs, Tensor, Any], Any]
    steps: tuple[str, ...]
    dropouts: tuple[str, ...] = ()  # children that draw the scales
    single_norm: str | None = None  # the path of a norm with the width of the single track or the MSA, if there is one
    switches: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()  # keywords that the forward accepts and drops
    unless: tuple[str, ...] = ()  # attributes that must be false, and whose effect a probe cannot see


_UPDATES = ("tri_mul_out", "tri_mul_in")
_ATTENTIONS = ("tri_att_start", "tri_att_end")
_TRIANGLES = (*_UPDATES, *_ATTENTIONS)
_ROWS, _COLUMNS = -3, -2


def _shared_along(z: Tensor, dim: int) -> list[int]:
    shape = list(z.shape)
    shape[dim] = 1
    return shape


def _drawn_by(layer: nn.Module, z: Tensor, dim: int, dtype: torch.dtype) -> Tensor | None:
    """The scale that this child multiplies by, which is what it makes of ones."""
    if not any(isinstance(part, nn.Dropout) and is_dropping(part) for part in layer.modules()):
        return None
    return layer(z.new_ones(_shared_along(z, dim), dtype=dtype))  # type: ignore[no-any-return]


def _boltz_noise(x: Tensor, shared: int) -> Tensor:
    """A number for each whole line."""
    return torch.rand([*_shared_along(x, shared)[:-1], 1], dtype=torch.float32, device=x.device)


def _kept(noise: Tensor, rate: float) -> Tensor:
    return (noise >= rate) / (1 - rate)


def _boltz_triangles(steps: Steps, z: Tensor, mask: Any, rate: float) -> Tensor:
    for name in _TRIANGLES:
        # Drawn at a rate of zero too, or the noise of the diffusion that follows would change.
        noise = _boltz_noise(z, _ROWS if name == "tri_att_end" else _COLUMNS)
        z = steps.add(name, z, mask, _kept(noise, rate) if rate else None)
    return z


def _boltz_pairs(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> Tensor:
    return steps.add("transition_z", _boltz_triangles(steps, z, mask, block.dropout if block.training else 0), None)


def _boltz_1_msa(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    m = given["m"]
    scale = _kept(_boltz_noise(m, _COLUMNS), block.msa_dropout if block.training else 0)
    m = m + scale * block.pair_weighted_averaging(m, z, mask, given["chunk_heads_pwa"])
    m = m + block.msa_transition(m, given["chunk_size_transition_msa"])
    z = z + block.outer_product_mean(m, given["msa_mask"], given["chunk_size_outer_product"])
    return steps.add(
        "z_transition", _boltz_triangles(steps, z, mask, block.z_dropout if block.training else 0), None
    ), m


def _boltz_1(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    s, z = given["s"], _boltz_pairs(block, steps, given, z, mask)
    if block.no_update_s:
        return s, z
    s = s + block.attention(s, z, given["mask"])
    return s + block.transition_s(s), z


def _boltz_2(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    s, z = given["s"].float(), _boltz_pairs(block, steps, given, z, mask)
    with torch.autocast("cuda", enabled=False):
        normalized = block.pre_norm_s(s)
        s = s + block.attention(s=normalized, z=z.float(), mask=given["mask"].float(), k_in=normalized)
        return block.s_post_norm(s + block.transition_s(s)), z


def _openfold_3_steps(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any, overwrites: bool) -> Tensor:
    inplace, layer = bool(given["inplace_safe"]), block.ps_dropout_row_layer
    for name in _TRIANGLES if getattr(block, "tri_mul_first", True) else (*_ATTENTIONS, *_UPDATES):
        if name in _UPDATES:
            # Updates in place have no dropout.
            scale = None if overwrites else _drawn_by(layer, z, _ROWS, steps.dtype(name))
            z = steps.add(name, z, mask, scale, inplace=overwrites)
        else:
            scale, ends = _drawn_by(layer, z, _ROWS, steps.dtype(name)), name == "tri_att_end"
            z = steps.add(name, z, mask, scale, inplace=inplace, transposed=ends, transpose_bias=ends)
    return steps.add("pair_transition", z, mask if given["_mask_trans"] else None, inplace=inplace)


def _openfold_3(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> Tensor:
    overwrites = bool(given["inplace_safe"]) and not given.get("use_cueq_triangle_kernels")
    return _openfold_3_steps(block, steps, given, z, mask, overwrites)


def _openfold_3_templates(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> Tensor:
    """One template at a time, which sets the order of the random numbers and bounds the memory."""
    inplace = bool(given["inplace_safe"])
    results = [
        _openfold_3_steps(block, steps, given, z.narrow(-4, index, 1), mask.narrow(-3, index, 1), inplace)
        for index in range(z.shape[-4])
    ]
    return z if inplace else results[0] if len(results) == 1 else torch.cat(results, -4)


def _protenix(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor | None, Tensor]:
    inplace = bool(given["inplace_safe"])
    overwrites = inplace and given.get("triangle_multiplicative") != "cuequivariance"
    for name in _TRIANGLES:
        scale = None
        if block.training and block.p_drop > 0 and not inplace:
            scale = F.dropout(z.new_ones(_shared_along(z, _ROWS), dtype=steps.dtype(name)), block.p_drop)
        # Protenix copies before the ending node, so the caller's tensor never holds the result.
        ends = name == "tri_att_end"
        z = steps.add(name, z, mask, scale, inplace=overwrites and not ends, transposed=ends)
    s, z = given["s"], steps.add("pair_transition", z, None, inplace=inplace)
    if block.c_s > 0:
        s = s + block.attention_pair_bias(a=s, s=None, z=z)
        s = s + block.single_transition(s)
    return s, z


def _esmfold(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor, Tensor]:
    s, bias = given["sequence_state"], block.pair_to_sequence(z)
    s = block.mlp_seq(s + block.drop(block.seq_attention(block.layernorm_1(s), mask=given["mask"], bias=bias)[0]))
    z = z + block.sequence_to_pair(s)
    for name, (layer, dim) in zip(_TRIANGLES, [(block.row_drop, _COLUMNS), (block.col_drop, _ROWS)] * 2, strict=True):
        z = steps.add(name, z, mask, _drawn_by(layer, z, dim, steps.dtype(name)))
    return s, block.mlp_pair(z)


def _esmfold_2(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> Any:
    for name in _UPDATES:
        z = steps.add(name, z, mask)
    return block.pair_transition(z)


_BOLTZ = {"s": "single", "z": "pair", "mask": "mask", "pair_mask": "pair_mask"}
_PAIRS = {"z": "pair", "pair_mask": "pair_mask"}
_OPENFOLD_3 = Family(
    "OpenFold 3",
    _PAIRS,
    _openfold_3,
    (*_TRIANGLES, "pair_transition"),
    dropouts=("ps_dropout_row_layer",),
    switches=("inplace_safe", "_mask_trans"),
)

FAMILIES = (
    Family("Boltz", _PAIRS, _boltz_pairs, (*_TRIANGLES, "transition_z")),
    Family("Boltz", _BOLTZ, _boltz_2, (*_TRIANGLES, "transition_z"), single_norm="pre_norm_s"),
    Family("Boltz", _BOLTZ, _boltz_1, (*_TRIANGLES, "transition_z"), single_norm="transition_s.norm"),
    Family(
        "Boltz",
        {"z": "pair", "m": "msa", "token_mask": "pair_mask", "msa_mask": "msa_mask"},
        _boltz_1_msa,
        (*_TRIANGLES, "z_transition"),
        single_norm="msa_transition.norm",
    ),
    _OPENFOLD_3,
    _OPENFOLD_3._replace(
        inputs={"t": "pair", "mask": "pair_mask"}, forward=_openfold_3_templates, unless=("ckpt_per_template",)
    ),
    Family(
        "Protenix",
        {"s": "single", **_PAIRS},
        _protenix,
        (*_TRIANGLES, "pair_transition"),
        single_norm="single_transition.layernorm1",
        switches=("inplace_safe",),
    ),
    Family(
        "ESMFold",
        {"sequence_state": "single", "pairwise_state": "pair", "mask": "mask"},
        _esmfold,
        _TRIANGLES,
        dropouts=("row_drop", "col_drop"),
        single_norm="layernorm_1",
        ignored=("residue_index",),
    ),
    Family("ESMFold2", {"pair_states": "pair", "pair_attention_mask": "pair_mask"}, _esmfold_2, _UPDATES),
)
