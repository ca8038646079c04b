"""Boltz-2's Pairformer stack with random weights, single track included, called as a prediction calls it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import trinorm
from trinorm.bench.case import Call, Case, Contest, Draw, Scale, Suite, relative_error
from trinorm.bench.limits import tf32
from trinorm.bench.suites.boltz_model import FULL, features, own_random_state, random_model, randomized
from trinorm.patch.layers import pair_stack
from trinorm.runtime.torch.tracing import is_capturing


def random_stack(device: torch.device, layers: int, single: int = 384, pair: int = 128) -> Any:
    from boltz.model.layers import initialize
    from boltz.model.layers.pairformer import PairformerModule

    with own_random_state(device), device, mock.patch.object(initialize, "trunc_normal_init_"):
        stack = PairformerModule(single, pair, layers, dropout=0.0, pairwise_num_heads=max(pair // 32, 1), v2=True)
    return randomized(stack.to(device), Draw(device)).eval()


def random_inputs(stack: Any, tokens: int, device: torch.device) -> list[Tensor]:
    draw, mask = Draw(device, 1), torch.ones(1, tokens, device=device)
    s, z = draw.normal(1, tokens, stack.layers[0].attention.c_s), draw.normal(1, tokens, tokens, stack.token_z)
    return [s, z, mask, mask[:, None] * mask[..., None]]


@torch.inference_mode()
def predicted(stack: Any, inputs: list[Tensor], *, autocast: bool = True) -> Any:
    with tf32(False), torch.autocast("cuda", torch.bfloat16, enabled=autocast and torch.cuda.is_available()):
        return stack(*inputs)


def patched(stack: Any, inputs: list[Tensor], **options: Any) -> Call:
    report = trinorm.patch(own := copy.deepcopy(stack), **options)
    predicted(own, inputs)
    if inputs[0].is_cuda and report.fell_back:
        raise RuntimeError(f"the stack was not fused: {report.fell_back}")

    def call() -> Any:
        if not is_capturing():
            return predicted(own, inputs)
        # GPU time is that of a graph. It must have an ordinary call's launches, so only the wait at their end goes.
        with mock.patch.multiple(pair_stack, can_wait=lambda: True, has_overflowed=_sum_without_waiting):
            return predicted(own, inputs)

    return call


def _sum_without_waiting(z: Tensor) -> bool:
    z.sum(dtype=torch.float32).isfinite()
    return False


def bioir(stack: Any, inputs: list[Tensor]) -> Call:
    """BioNeMo Inference Runtime's, with its defaults and the same weights. It takes and gives bf16."""
    from bionemo_ir._torch.layers.transformers.pairformer import PairformerModule
    from bionemo_ir.models.boltz2 import Boltz2
    from bionemo_ir.models.boltz2.convert import convert_hf_pairformer_torch

    config = Boltz2.get_pretrained_config("boltz-2").trunk.pairformer
    config.num_blocks = stack.num_blocks
    with own_random_state(inputs[0].device):
        own = PairformerModule(config)
    weights = {f"pairformer_module.{name}": each.cpu() for name, each in stack.state_dict().items()}
    own.load_weights(convert_hf_pairformer_torch(config, weights=weights))
    return partial(predicted, own.to(inputs[0].device).eval(), [each.bfloat16() for each in inputs], autocast=False)


def _contest(device: torch.device, *, tokens: int, sizes: tuple[int, ...]) -> Contest:
    stack = random_stack(device, *sizes)
    inputs = random_inputs(stack, tokens, device)
    exact = predicted(stack, inputs, autocast=False)
    contenders = {
        "trinorm bfloat16": partial(patched, stack, inputs, precision="bfloat16"),
        "trinorm": partial(patched, stack, inputs),
        "BioIR": partial(bioir, stack, inputs),
    }
    return Contest(contenders, lambda result: dict(zip("sz", map(relative_error, result, exact), strict=True)), 0.1)


def _trunk(device: torch.device, *, tokens: int, sizes: Mapping[str, Any]) -> Contest:
    """Its pair output, after four passes through the template, MSA and Pairformer stacks."""
    model, batch = random_model(sizes, device), features(tokens, 64, Draw(device))

    def pairs(model: Any, autocast: bool = True) -> Any:
        predict = partial(model, batch, recycling_steps=3, num_sampling_steps=2)
        stop = mock.patch.object(model.distogram_module, "forward", side_effect=StopIteration)
        with stop as spy, contextlib.suppress(StopIteration):
            predicted(predict, [], autocast=autocast)
        return spy.call_args.args[0]

    def patched_trunk(**options: Any) -> Call:
        trinorm.patch(own := copy.deepcopy(model), **options)
        return partial(pairs, own)

    exact = pairs(model, autocast=False)
    contenders: dict[str, Any] = {
        "trinorm bfloat16": partial(patched_trunk, precision="bfloat16"),
        "trinorm": patched_trunk,
        "eager": lambda: partial(pairs, model),
    }
    return Contest(contenders, lambda z: {"z": relative_error(z, exact)}, 0.1)


def _cases(scale: Scale) -> Iterator[Case]:
    # The trunk has 64 layers. Errors grow with the depth, and the conversions at a stack's ends count less.
    depths = {"full": {128: 64, 384: 64, 1024: 16}, "quick": {384: 16}, "tiny": {5: 2}}[scale]
    for tokens, layers in depths.items():
        build = partial(_contest, tokens=tokens, sizes=(layers, 32, 32) if scale == "tiny" else (layers,))
        yield Case(f"{tokens} tokens, {layers} layers", build, clocks=("gpu", "wall"), pair_tensor=512 * tokens**2)
    if scale == "full":
        yield Case("The trunk, 128 tokens", partial(_trunk, tokens=128, sizes=FULL), clocks=())


SUITE = Suite("Boltz-2's Pairformer stack", _cases, plots=())
