"""A norm over the last dimension or over groups of it, with a gate before or after."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.ops.norm.api import layer_norm, rms_norm
from trinorm.patch import state
from trinorm.patch.call import NOT_PLAIN, OTHER_SHAPES, Call, Declined, Inputs, Manner
from trinorm.patch.layers import norm
from trinorm.patch.proof.form import Blank, dense
from trinorm.patch.proof.outcome import Outcome
from trinorm.patch.proof.probe import Probe
from trinorm.patch.proof.terms import GATED_NORMS, Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Examiner, Recogniser


@dataclass(frozen=True, kw_only=True)
class GatedNormRecipe(norm.NormRecipe):
    """A manner's details are a zero, and then the dimensions that the result lacks: Falcon-H1 drops a lone token's."""

    shape: tuple[int]
    groups: int = 1
    gate_first: bool = False
    gate_activation: str = "silu"

    @property
    def description(self) -> str:
        gate = f"{self.gate_activation} gate {'first' if self.gate_first else 'last'}"
        return ", ".join([super().description, gate, *[f"{self.groups} groups"] * (self.groups > 1)])

    def claim(self) -> Any:
        return super().claim(), self.groups, self.gate_first, self.gate_activation

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        x, gate = given.values()
        if gate is not None and not (isinstance(gate, Tensor) and gate.dtype in FLOAT_DTYPES):
            return NOT_PLAIN
        return super().objection(given, needs_gradient) or (
            None if gate is None or gate.shape == x.shape else OTHER_SHAPES
        )

    def compute(self, call: Call) -> Tensor:
        x, gate = call.given.values()
        out_dtype, (_, *squeezed) = call.manner
        vectors: Any = [call.weights[""].get(name) for name in ("norm_weight", "norm_bias")[: 1 + self.center]]
        if self.groups > 1:
            x, gate, *vectors = (t if t is None else t.unflatten(-1, (self.groups, -1)) for t in (x, gate, *vectors))
        y = call.launch(
            layer_norm if self.center else rms_norm,
            x,
            x.shape[-1],
            *vectors,
            torch.finfo(torch.float32).eps if self.eps is None else self.eps,
            weight_offset=self.weight_offset,
            out_dtype=out_dtype,
            gate=gate,
            gate_first=self.gate_first,
            gate_activation=self.gate_activation,
        )
        y = y.flatten(-2) if self.groups > 1 else y
        return y.squeeze(squeezed) if squeezed else y

    def terms(self, twin: Any, given: Inputs) -> Terms:
        return Terms(GATED_NORMS, (self.eps or 0, self.shape[0] // self.groups))

    def samples(self) -> Iterator[Inputs]:
        yield dict.fromkeys(self.signature.inputs, dense(4, 6, *self.shape))

    def draw(self, probe: Probe, name: str, blank: Blank) -> Tensor:
        if name != self.signature.inputs[0]:
            return 2 * probe.normal(blank.shape)
        return probe.rows(blank.shape, (-2, 0.5) if blank.dtype == torch.float16 else (-7, 3))

    def manners(self, own: Outcome) -> Iterable[Manner]:
        y, x = norm.one_tensor(own), own.given[self.signature.inputs[0]]
        if not y.is_contiguous():
            raise Unfit(norm.OTHER_ORDER)
        ones = [axis for axis, size in enumerate(x.shape[:-1]) if size == 1]
        choices = list(itertools.combinations(ones, max(x.dim() - y.dim(), 0))) or [()]
        return [Manner(y.dtype, (0, *squeezed)) for squeezed in choices]


def _takes_two_inputs(module: nn.Module) -> bool:
    return len(norm.argument_names(module)) == 2


def _candidates(module: nn.Module, judge: Examiner) -> Iterator[GatedNormRecipe]:
    outline, source, held = judge.outline(module), norm.vector_source(module), list(state.tensors(module).values())
    if not held or held[0].dim() != 1:
        raise Unfit("it takes a second input, and has no weight that gives its width")
    signature, width = judge.signature(module, 2), len(held[0])
    if len(signature.inputs) != 2:
        raise Unfit("its forward does not name a second input")
    # A module states either the number of its groups or their size.
    stated = [value for value in state.settings(module).values() if type(value) is int and value > 0]
    counts = [count for value in stated if width % value == 0 for count in (value, width // value)]
    variants = [
        {"groups": groups, "gate_first": first, "gate_activation": activation}
        for groups, first, activation in itertools.product(
            dict.fromkeys([1, *counts]), (True, False), ("silu", "sigmoid")
        )
    ]
    unknown = GatedNormRecipe(signature=signature, outline=outline, sources={"": (source,)}, shape=(width,))
    yield norm.search(
        unknown, module, variants, "takes a second input, but computes no norm with a SiLU or sigmoid gate"
    )


RECOGNISER = Recogniser(
    lambda module: norm.RECOGNISER.is_shaped_like(module) and _takes_two_inputs(module),
    lambda module: norm.RECOGNISER.is_expected(module) and _takes_two_inputs(module),
    _candidates,
)
