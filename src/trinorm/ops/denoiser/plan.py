"""The steps of a denoiser. All that needs neither the coordinates nor the noise level is taken once for a run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.blocks.rows.adaptive_norm import Condition
from trinorm.blocks.rows.norm import Norm, convert, normalize
from trinorm.blocks.rows.operands import Operand, new_operand
from trinorm.blocks.rows.project import joined, project, project_into, project_swiglu
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.views import matrix
from trinorm.ops.denoiser.reference import Options
from trinorm.ops.denoiser.triton.ends import add_noise_level, add_positions, position_updates
from trinorm.ops.denoiser.triton.tokens import pool, spread
from trinorm.ops.denoiser.triton.windows import attend_in_windows
from trinorm.ops.denoiser.weights import heads_of, key_condition, layers_in
from trinorm.ops.diffusion_transformer.plan import Layer, conditions_of, transform
from trinorm.ops.diffusion_transformer.weights import LayerWeights
from trinorm.ops.pair_bias_attention.plan import attend_to_all, attended, laid_out_bias
from trinorm.ops.pair_bias_attention.weights import AttentionWeights
from trinorm.ops.portable import require_kernels
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    require_kernels(plan, given, on_hopper=True)
    x, steps = plan.dense(given["x"]), _Steps(plan, given, options)
    with plan.once():
        fixed = {name: plan.dense(given[name]) for name in ("atoms", "atom_condition", "atom_tokens")}
        windows = plan.dense(given["window_keys"]), plan.dense(given["window_mask"])
        encoder, decoder = (steps.conditions(fixed["atom_condition"], group) for group in ("encoder", "decoder"))
    over_atoms = functools.partial(attend_in_windows, plan, x.shape[:3], *windows)
    mask = None if given["mask"] is None else given["mask"].unsqueeze(1)
    over_tokens = functools.partial(attend_to_all, plan, x.shape[:2], mask)

    s = add_noise_level(plan, given, options.eps)
    for layer in layers_in(given, "conditioning"):
        s = steps.after_transition(s, layer)
    steps.transform(q := add_positions(plan, fixed["atoms"], x, given), "encoder", encoder, over_atoms)
    a = pool(plan, steps.for_tokens(q), fixed["atom_tokens"], steps.mapped(s, "single"), options.count_eps)
    steps.transform(a, "transformer", steps.conditions(s, "transformer"), over_tokens)
    if options.keeps_tokens:
        plan.call(Tensor.copy_, results["tokens"], a)
    q = spread(plan, steps.mapped(a, "spread"), fixed["atom_tokens"], q)
    steps.transform(q, "decoder", decoder, over_atoms)
    position_updates(plan, q, given, options.eps, results["y"])


class _Steps:
    """They take dense `[B, row, channel]` or `[B, S, row, channel]`, and make it in fp32."""

    def __init__(self, plan: Plan, given: Tensors, options: Options) -> None:
        self.plan, self.given, self.options = plan, given, options

    def after_transition(self, s: Tensor, layer: Tensors) -> Tensor:
        rows, z = self._normalized(s, layer["norm_weight"], layer["norm_bias"])
        hidden = project_swiglu(rows, z, joined(rows, [layer["activated_weight"], layer["up_weight"]]))
        result = self.plan.new(s.shape, torch.float32)
        project_into(rows, hidden, joined(rows, [layer["down_weight"]]), result, addend=s)
        return result

    def mapped(self, x: Tensor, name: str) -> Tensor:
        rows, z = self._normalized(x, self.given[f"{name}_norm_weight"], self.given[f"{name}_norm_bias"])
        weight = self.given[f"{name}_weight"]
        result = self.plan.new((*x.shape[:-1], len(weight)), torch.float32)
        project_into(rows, z, joined(rows, [weight]), result)
        return result

    def for_tokens(self, q: Tensor) -> Tensor:
        """Rounded to the arithmetic, since it is the largest buffer of a step."""
        rows = self._rows(q)
        convert(rows, [matrix(q.flatten(0, -2))], z := new_operand(rows, q.shape[-1]))
        return project(rows, z, joined(rows, [self.given["pool_weight"]]))[0].unflatten(0, q.shape[:-1])

    def conditions(self, s: Tensor, group: str) -> list[Sequence[Condition]]:
        """Each layer's, for all samples."""
        by_layer = []
        for layer in layers_in(self.given, group):
            first, _, second, _ = LayerWeights.among(layer)
            by_layer.append([half for half in (first, key_condition(layer), second) if half])
        halves, sharing = [half for each in by_layer for half in each], (s.shape[1], self.given["x"].shape[1])
        conditions = conditions_of(self._rows(s), matrix(s.flatten(0, -2)), halves, self.options.eps, *sharing)
        return [[conditions.pop(0) for _ in each] for each in by_layer]

    def transform(
        self, x: Tensor, group: str, conditions: Sequence[Sequence[Condition]], core: Callable[..., None]
    ) -> None:
        """In place."""
        rows, layers = self._rows(x), []

        def attend(weights: AttentionWeights, core: Any, z: Operand, keys: Operand | None = None) -> Operand:
            return attended(rows, weights, core, z, None if keys is None else (rows, keys))

        for layer, own in zip(layers_in(self.given, group), conditions, strict=True):
            weights = LayerWeights.among(layer)
            bias = laid_out_bias(rows, layer["pair"].unsqueeze(1), weights.attention, self.options.eps)
            biased = functools.partial(core, bias, heads_of(layer), rows.arithmetic)
            layers.append(Layer(weights, own, functools.partial(attend, weights.attention, biased)))
        transform(rows, x, layers, None, self.options.eps, x, self.options.chains_keys)

    def _rows(self, x: Tensor) -> Rows:
        return Rows.of_matrix(self.plan, self.options.arithmetic, x.shape[:-1].numel(), may_split=True)

    def _normalized(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Rows, Operand]:
        rows = self._rows(x)
        z = new_operand(rows, x.shape[-1])
        normalize(rows, matrix(x.flatten(0, -2)), Norm(weight, bias, self.options.eps), z)
        return rows, z
