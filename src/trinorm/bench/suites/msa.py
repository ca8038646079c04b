"""The outer product mean and the pair-weighted average, beside Boltz's own modules: fp32, under bf16 autocast.

BioIR has neither autocast nor gradients, so its inputs and weights are bf16.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import trinorm
from trinorm.bench.case import Call, Case, Contest, Draw, Scale, Stage, Suite
from trinorm.bench.limits import tf32
from trinorm.bench.suites.models import Results, joined, judged_in_float32, randomized
from trinorm.bench.summaries import error_beside

_WIDTH, _PAIR_WIDTH, _HIDDEN, _HEADS = 64, 128, 32, 8
# In inference on more tokens than these, Boltz works in chunks.
_WHOLE_TOKENS = 384


class _Layer(NamedTuple):
    module: nn.Module
    leaves: dict[str, Tensor]  # the inputs that get a gradient
    own: Callable[[], Tensor]
    ours: Callable[[], Tensor]
    bioir: Callable[[], Call]


def _weights(module: nn.Module, children: Mapping[str, str]) -> dict[str, Any]:
    parameters = ((role, module.get_submodule(child).named_parameters()) for role, child in children.items())
    return {f"{role}_{kind}": tensor for role, named in parameters for kind, tensor in named}


def _in_bioir(peer: Any, module: Any, fused: str, parts: tuple[str, str], *inputs: Tensor) -> Call:
    """With the module's weights, of which it holds two as one, and with the norms of its own models."""
    from bionemo_ir._torch.layers.normalization import replace_with_fused_layernorm

    weights = module.state_dict()
    weights[f"{fused}.weight"] = torch.cat([weights.pop(f"{part}.weight") for part in parts])
    peer.to(inputs[0].device).load_state_dict(weights)
    replace_with_fused_layernorm(peer)
    return partial(torch.no_grad()(peer.forward), *(each.bfloat16() for each in inputs))


def _outer_product(m: Tensor, draw: Draw, in_chunks: bool) -> _Layer:
    from boltz.model.layers.outer_product_mean import OuterProductMean

    module = randomized(OuterProductMean(_WIDTH, _HIDDEN, _PAIR_WIDTH).to(m.device), draw)
    children = {"norm": "norm", "left": "proj_a", "right": "proj_b", "out": "proj_o"}
    weights = trinorm.OuterProductMeanWeights(**_weights(module, children))
    mask = draw.integers(10, *m.shape[:-1]).clamp(max=1)
    own = partial(module, m, mask, 4 if in_chunks else None)
    # In chunks, Boltz's result is fp32. A residual gives ours that dtype too.
    zeros = m.new_zeros(_PAIR_WIDTH).expand(1, m.shape[2], m.shape[2], -1) if in_chunks else None

    def bioir() -> Call:
        from bionemo_ir._torch.layers.outer_product_mean import OuterProductMean

        peer = OuterProductMean(_WIDTH, _HIDDEN, _PAIR_WIDTH, dtype=torch.bfloat16)
        return _in_bioir(peer, module, "fused_proj_a_b", ("proj_a", "proj_b"), m, mask)

    return _Layer(module, {"dm": m}, own, partial(trinorm.outer_product_mean, m, weights, mask, residual=zeros), bioir)


def _averaging(m: Tensor, draw: Draw, in_chunks: bool) -> _Layer:
    from boltz.model.layers.pair_averaging import PairWeightedAveraging

    module = randomized(PairWeightedAveraging(_WIDTH, _PAIR_WIDTH, _HIDDEN, _HEADS).to(m.device), draw)
    children = {"norm": "norm_m", "value": "proj_m", "gate": "proj_g", "pair_norm": "norm_z", "pair": "proj_z"}
    weights = trinorm.PairWeightedAverageWeights(**_weights(module, {**children, "out": "proj_o"}))
    z = draw.normal(1, m.shape[2], m.shape[2], _PAIR_WIDTH).requires_grad_(m.requires_grad)
    mask = draw.integers(10, *z.shape[:-1]).clamp(max=1).float()
    ours = partial(trinorm.pair_weighted_average, m, z, weights, mask, mask_penalty=1e6)

    def bioir() -> Call:
        from bionemo_ir._torch.layers.pair_averaging import PairWeightedAveraging

        peer = PairWeightedAveraging(_WIDTH, _PAIR_WIDTH, _HIDDEN, _HEADS, dtype=torch.bfloat16)
        return _in_bioir(peer, module, "fused_proj_m_g", ("proj_m", "proj_g"), m, z, mask)

    return _Layer(module, {"dm": m, "dz": z}, partial(module, m, z, mask, in_chunks), ours, bioir)


_LAYERS = {"outer product": _outer_product, "averaging": _averaging}


class _Problem(NamedTuple):
    layer: str
    tokens: int
    sequences: int
    trains: bool = False

    @property
    def case(self) -> Case:
        name = f"{self.layer}, {self.tokens} × {self.sequences}" + ", training" * self.trains
        channels = _HIDDEN**2 if self.layer == "outer product" else _HEADS * _HIDDEN
        # The large product alone, of which a training step needs two more.
        flops = 2 * self.tokens**2 * self.sequences * channels * (3 if self.trains else 1)
        return Case(name, self._contest, [Stage(4 * self.tokens * self.sequences * _WIDTH, flops)])

    def _contest(self, device: torch.device) -> Contest:
        draw = Draw(device)
        m = draw.normal(1, self.sequences, self.tokens, _WIDTH).requires_grad_(self.trains)
        with torch.random.fork_rng([]):
            layer = _LAYERS[self.layer](m, draw, not self.trains and self.tokens > _WHOLE_TOKENS)
        leaves = [*layer.leaves.values(), *layer.module.train(self.trains).parameters()]
        shape = (1, self.tokens, self.tokens, _PAIR_WIDTH) if self.layer == "outer product" else m.shape
        upstream = draw.normal(*shape, dtype=torch.bfloat16) if self.trains else None

        def step(run: Callable[[], Tensor], exact: bool = False) -> Any:
            with tf32(False), torch.set_grad_enabled(self.trains):
                with torch.autocast(device.type, torch.bfloat16, enabled=not exact):
                    y = run()
                return y if upstream is None else torch.autograd.grad(y, leaves, upstream.to(y.dtype))

        def named(result: Any) -> Results:
            if not self.trains:
                return {"y": result}
            return {**dict(zip(layer.leaves, result, strict=False)), "dw": joined(result[len(layer.leaves) :])}

        contenders = {"trinorm": lambda: partial(step, layer.ours), "eager": lambda: partial(step, layer.own)}
        peers = {} if self.trains else {"BioIR": layer.bioir}
        return judged_in_float32({**contenders, **peers}, partial(step, layer.own, exact=True), named)


# Tokens, sequences, and whether it trains.
_SIZES = {
    "tiny": ((6, 5, False), (6, 5, True)),
    "quick": ((384, 4096, False), (384, 1024, True)),
    "full": ((384, 4096, False), (1024, 4096, False), (437, 3001, False), (811, 1777, False), (384, 1024, True)),
}


def _cases(scale: Scale) -> Iterator[Case]:
    return (_Problem(layer, *size).case for size in _SIZES[scale] for layer in _LAYERS)


SUITE = Suite("The MSA layer's operations, for tokens × sequences", _cases, partial(error_beside, "eager"), plots=())
