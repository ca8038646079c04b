"""One triangle update as a benchmark case: its inputs, its contenders and its limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import trinorm
from trinorm.bench.case import PORTABLE, Call, Case, Contest, Draw, Stage, compiled, on_portable_kernels, relative_error
from trinorm.bench.limits import tf32
from trinorm.bench.suites.update_definition import Weights, exact_entries, exact_gradients, plain_update, sampled_lines
from trinorm.runtime.sizes import round_up

EVERYONE = ("trinorm", "cuEquivariance", "eager", "torch.compile")
# `memory="low"`, and where no gradient is needed also `inplace=True`.
LOW_MEMORY = "trinorm low"


class _Arithmetic(NamedTuple):
    inputs: torch.dtype  # of x and the weights
    operands: torch.dtype  # of the products, and of the result
    tolerance: float


_ARITHMETIC = {
    "bf16": _Arithmetic(torch.bfloat16, torch.bfloat16, 3e-2),
    "fp16": _Arithmetic(torch.float16, torch.float16, 5e-3),
    "autocast": _Arithmetic(torch.float32, torch.bfloat16, 3e-2),
    "tf32": _Arithmetic(torch.float32, torch.float32, 5e-3),
    "fp32": _Arithmetic(torch.float32, torch.float32, 1e-4),
}
# cuEquivariance's name for each weight that it names differently, with ours that it stacks.
_STACKED = {
    "p_in_weight": ("left_weight", "right_weight"),
    "g_in_weight": ("left_gate_weight", "right_gate_weight"),
    "p_out_weight": ("out_weight",),
    "g_out_weight": ("out_gate_weight",),
}


@dataclass(frozen=True)
class Update:
    length: int
    channels: int = 128
    hidden: int = 128
    arithmetic: str = "bf16"
    direction: str = "outgoing"

    def __str__(self) -> str:
        parts = [f"N={self.length}"]
        if (self.channels, self.hidden) != (128, 128):
            parts.append(f"C/H={self.channels}/{self.hidden}")
        parts += [option for option in (self.arithmetic, self.direction) if option not in ("bf16", "outgoing")]
        return " ".join(parts)

    def inference(self, contenders: Sequence[str] = EVERYONE, *, prefix: str = "", **options: Any) -> Case:
        return self._case(prefix, partial(self._forward_contest, contenders, False), self._forward_stages(), options)

    def training(self, contenders: Sequence[str] = EVERYONE, *, prefix: str = "", **options: Any) -> Case:
        stages = self._forward_stages() + self._backward_stages()
        return self._case(prefix, partial(self._training_contest, contenders), stages, options)

    def before_backward(self, contenders: Sequence[str], *, prefix: str) -> Case:
        """The forward pass of a training step, for what it keeps."""
        return self._case(prefix, partial(self._forward_contest, contenders, True), (), {"clocks": ()})

    def _forward_stages(self) -> list[Stage]:
        kind = self._kind
        return forward_stages(1, self.length, self.channels, self.hidden, kind.inputs, kind.operands, kind.operands)

    def _backward_stages(self) -> list[Stage]:
        """The stages in reverse. Each product needs two more, and the projections are computed again."""
        pairs, operands = self.length**2, self._kind.operands
        outer, inner = pairs * self.channels * self._kind.inputs.itemsize, pairs * self.hidden * operands.itemsize
        projection = 2 * pairs * self.channels * self.hidden
        return [
            Stage(3 * outer + 2 * inner, 6 * projection, operands),
            Stage(6 * inner, 4 * pairs * self.length * self.hidden, operands),
            Stage(3 * outer + 2 * inner, 12 * projection, operands),
        ]

    @property
    def _kind(self) -> _Arithmetic:
        return _ARITHMETIC[self.arithmetic]

    def _case(self, prefix: str, build: Any, stages: Sequence[Stage], options: dict[str, Any]) -> Case:
        pair_tensor = round_up(self.length, 16) ** 2 * self.channels * self._kind.inputs.itemsize
        return Case(f"{prefix} {self}".strip(), build, stages, pair_tensor=pair_tensor, **options)

    def _forward_contest(self, contenders: Sequence[str], gradients: bool, device: torch.device) -> Contest:
        x, weights, mask = self._inputs(Draw(device))
        rows, columns = (sampled_lines(self.length, device, seed) for seed in (1, 2))
        exact = exact_entries(x, weights, mask, self.direction, rows, columns)

        def set_up(name: str) -> Call:
            return self._bind(name, x, weights, mask, gradients)[0]

        # The contender that overwrites x comes last.
        order = sorted(contenders, key=lambda name: name == LOW_MEMORY)
        return Contest(
            {name: partial(set_up, name) for name in order},
            lambda y: {"y": relative_error(y[:, rows][:, :, columns], exact)},
            self._kind.tolerance,
        )

    def _training_contest(self, contenders: Sequence[str], device: torch.device) -> Contest:
        draw = Draw(device)
        x, weights, mask = self._inputs(draw)
        upstream = draw.normal(*x.shape, dtype=self._kind.operands)
        exact = exact_gradients(x, weights, mask, self.direction, upstream)

        def set_up(name: str) -> Call:
            forward, leaves = self._bind(name, x, weights, mask, gradients=True)
            tensors = tuple(leaves.values())

            def step() -> Weights:
                return dict(zip(leaves, torch.autograd.grad(forward(), tensors, upstream), strict=True))

            # A backward pass reads the process's settings too.
            call = tf32(self.arithmetic == "tf32")(step)
            return on_portable_kernels(call) if name == PORTABLE else call

        def errors(gradients: Weights) -> dict[str, float]:
            return {name: relative_error(gradient, exact[name]) for name, gradient in _unstack(gradients).items()}

        return Contest({name: partial(set_up, name) for name in contenders}, errors, self._kind.tolerance)

    def _inputs(self, draw: Draw) -> tuple[Tensor, Weights, Tensor]:
        dtype, n, c, h = self._kind.inputs, self.length, self.channels, self.hidden
        shapes = dict.fromkeys(("left", "right", "left_gate", "right_gate"), (h, c)) | {
            "out": (c, h),
            "out_gate": (c, c),
        }
        weights = {f"{name}_weight": draw.normal(*shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
        for name, width in (("norm_in", c), ("norm_out", h)):
            weights |= {f"{name}_weight": 1 + 0.1 * draw.normal(width), f"{name}_bias": 0.1 * draw.normal(width)}
        # Few zeros, because a card multiplies zeros faster than real data.
        mask = (draw.integers(16, 1, n, n, dtype=torch.uint8) > 0).to(dtype)
        return draw.normal(1, n, n, c, dtype=dtype), {name: weight.to(dtype) for name, weight in weights.items()}, mask

    def _bind(self, name: str, x: Tensor, weights: Weights, mask: Tensor, gradients: bool) -> tuple[Call, Weights]:
        """A contender's forward pass, and the tensors that it can be differentiated by."""
        weights = _stack(weights) if name == "cuEquivariance" else weights
        weights = {key: weight.detach().requires_grad_(gradients) for key, weight in weights.items()}
        x = x.detach().requires_grad_(gradients)
        forward: Callable[..., Tensor]
        if name == "cuEquivariance":
            from cuequivariance_torch import triangle_multiplicative_update

            forward = partial(triangle_multiplicative_update, x, mask=mask, **weights)
        elif name in ("eager", "torch.compile"):
            forward = partial(plain_update if name == "eager" else compiled(plain_update), x, weights, mask)
        else:
            options: dict[str, Any] = {"memory": "low", "inplace": not gradients} if name == LOW_MEMORY else {}
            forward = partial(trinorm.triangle_multiply, x, trinorm.TriangleWeights(**weights), mask, **options)
        call: Call = partial(forward, direction=self.direction)
        if self.arithmetic == "autocast":
            call = torch.autocast(x.device.type, torch.bfloat16)(call)
        elif self._kind.operands == torch.float32:
            call = tf32(self.arithmetic == "tf32")(call)
        return call, {"x": x, **weights}


def forward_stages(
    batch: int, n: int, c: int, h: int, dtype: torch.dtype, operands: torch.dtype, result: torch.dtype
) -> list[Stage]:
    """Project, contract and finish, each through memory."""
    pairs = batch * n * n
    outer, inner = pairs * c * dtype.itemsize, pairs * h * operands.itemsize
    # The output gate is either computed from a second reading of x, or stored and read back.
    gate = min(outer, 2 * inner)
    return [
        Stage(outer + 2 * inner, 8 * pairs * c * h, operands),
        Stage(3 * inner, 2 * pairs * n * h, operands),
        Stage(inner + gate + pairs * c * result.itemsize, 4 * pairs * c * h, operands),
    ]


def _stack(weights: Weights) -> Weights:
    rest = dict(weights)
    stacked = {theirs: torch.cat([rest.pop(name) for name in ours]) for theirs, ours in _STACKED.items()}
    return stacked | rest


def _unstack(tensors: Weights) -> Weights:
    parts: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        ours = _STACKED.get(name, (name,))
        parts |= zip(ours, tensor.chunk(len(ours)), strict=True)
    return parts
