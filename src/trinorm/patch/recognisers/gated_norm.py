"""A norm over the last dimension or over groups of it, with a gate before or after."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from trinorm.ops.norm.api import layer_norm, rms_norm
from trinorm.patch import state
from trinorm.patch.probe import Inputs, Probe, Unfit, by_reference, call_for_tensor, error
from trinorm.patch.recipe import NOT_PLAIN, OTHER_RESULT, OTHER_SHAPES, Kind, Recipe, Recogniser, autocast_dtype
from trinorm.patch.recognisers import norm
from trinorm.patch.signature import Signature
from trinorm.runtime.torch.tracing import are_plain_types

_LEADING_SHAPE = (4, 6)


class Manner(NamedTuple):
    out_dtype: torch.dtype
    squeezed: tuple[int, ...]  # Falcon-H1 drops a sequence of length one from its result


@dataclass(frozen=True)
class GatedNormRecipe(Recipe):
    ungated: norm.NormRecipe
    signature: Signature
    groups: int
    gate_first: bool
    gate_activation: str
    may_lack_gate: bool = False

    @property
    def description(self) -> str:
        gate = f"{self.gate_activation} gate {'first' if self.gate_first else 'last'}"
        return ", ".join([self.ungated.description, gate, *[f"{self.groups} groups"] * (self.groups > 1)])

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | str:
        if is_compiling():
            return norm.COMPILED
        given = self.signature.bind(args, kwargs)
        if given is None:
            return norm.OTHER_ARGUMENTS
        x, gate = given[self.signature.names[0]], given[self.signature.names[1]]
        vectors = self.ungated.vectors(module)
        if isinstance(vectors, str):
            return vectors
        if x is None or (gate is None and not self.may_lack_gate) or not are_plain_types((type(x), type(gate))):
            return NOT_PLAIN
        for rows in (x,) if gate is None else (x, gate):
            if rows.is_nested or rows.shape != x.shape or rows.shape[-1:] != self.ungated.shape:
                return OTHER_SHAPES
            if not rows.is_contiguous() and list(rows.stride()) != sorted(rows.stride(), reverse=True):
                return norm.OTHER_ORDER
        dtypes = [None if tensor is None else tensor.dtype for tensor in (x, gate, *vectors)]
        kind = (x.device, autocast_dtype(x), tuple([size == 1 for size in x.shape[:-1]]), *dtypes)
        manner = self.manners.get(kind) or self.manner(module, kind)
        if type(manner) is str:
            return manner
        y = self._launch(x, gate, vectors, manner.out_dtype)
        return y.squeeze(manner.squeezed) if manner.squeezed else y

    def define(self, twin: nn.Module, inputs: Inputs) -> Tensor:
        x, gate = inputs.values()
        return by_reference(self._launch, x, gate, self.ungated.vectors_by_name(twin), x.dtype)

    def _launch(self, x: Any, gate: Any, vectors: Sequence[Any], out_dtype: torch.dtype) -> Tensor:
        if self.groups > 1:
            x, gate, *vectors = (t if t is None else t.unflatten(-1, (self.groups, -1)) for t in (x, gate, *vectors))
        function: Any = layer_norm if self.ungated.center else rms_norm
        y: Tensor = function(
            x,
            x.shape[-1],
            *vectors[: 1 + self.ungated.center],
            self.ungated.eps,
            weight_offset=self.ungated.weight_offset,
            out_dtype=out_dtype,
            gate=gate,
            gate_first=self.gate_first,
            gate_activation=self.gate_activation,
        )
        return y.flatten(-2) if self.groups > 1 else y

    def observe(self, module: nn.Module, kind: Kind) -> Manner | str:
        device, _, ones, *dtypes = kind
        if not norm.are_wide_floats(dtypes):
            return norm.OTHER_DTYPES
        assert self.ungated.shape is not None
        probe, leading = Probe(device), [1 if is_one else 3 + axis % 2 for axis, is_one in enumerate(ones)]
        twin = probe.stand_in(module, None)
        x, gate = _draw(probe, leading, self.ungated.shape, (-2, 0.5))
        x, gate = x.to(dtypes[0]), dtypes[1] and gate.to(dtypes[1])
        try:
            y = call_for_tensor(twin, dict(zip(self.signature.names, (x, gate), strict=True)))
        except Unfit as unfit:
            return str(unfit)
        exact = self.define(twin, dict(zip(self.signature.names, (x.double(), gate), strict=True)))
        limit = norm.rounding_limit([x, y, x if gate is None else gate, *twin.parameters()])
        for squeezed in itertools.combinations(
            [axis for axis in range(len(ones)) if ones[axis]], max(x.dim() - y.dim(), 0)
        ):
            if y.is_contiguous() and error(y, exact.squeeze(squeezed)) <= limit:
                return Manner(y.dtype, squeezed)
        return OTHER_RESULT


def _draw(probe: Probe, leading: Sequence[int], shape: Sequence[int], *powers: Any) -> tuple[Tensor, Tensor]:
    gate = 2 * probe.normal(*leading, *shape)
    gate.view(-1)[0], gate.view(-1)[-1] = 20, -20  # outliers, to show clipping
    return probe.rows(leading, shape, *powers), gate


def _takes_two_inputs(module: nn.Module) -> bool:
    return not module._modules and len(inspect.signature(type(module).forward).parameters) == 3


def _recognise(module: nn.Module, probe: Probe) -> GatedNormRecipe:
    held = list(norm.checked_tensors(module).values())
    if not held or held[0].dim() != 1:
        raise Unfit("it takes a second input, and has no weight that gives its width")
    twin, shape = probe.stand_in(module), tuple(held[0].shape)
    signature = Signature.of(twin, 2)
    if len(signature.inputs) != 2:
        raise Unfit("its forward does not name a second input")
    inputs = dict(zip(signature.inputs, _draw(probe, _LEADING_SHAPE, shape), strict=True))
    with torch.no_grad():
        y, wide = call_for_tensor(twin.eval(), inputs), {name: value.double() for name, value in inputs.items()}
        fitting = (
            each for each in _guesses(twin, shape, signature) if error(y, each.define(twin, wide)) <= norm.TOLERANCE
        )
        recipe = next(fitting, None)
    if recipe is None:
        raise Unfit("it takes a second input, but computes no norm with a SiLU or sigmoid gate")
    probe.compare(twin, {name: value.requires_grad_() for name, value in inputs.items()}, recipe.define, norm.TOLERANCE)
    try:
        probe.compare(twin, inputs | {signature.inputs[1]: None}, recipe.define, norm.TOLERANCE)
    except Unfit:
        return recipe
    return replace(recipe, may_lack_gate=True)


def _guesses(twin: nn.Module, shape: tuple[int, ...], signature: Signature) -> Iterator[GatedNormRecipe]:
    # A module states either the number of its groups or their size.
    stated = [value for value in state.settings(twin).values() if type(value) is int and value > 0]
    counts = [count for value in stated if shape[0] % value == 0 for count in (value, shape[0] // value)]
    for ungated in norm.guesses(twin, shape, signature.inputs[0]):
        for form in itertools.product(dict.fromkeys([1, *counts]), (True, False), ("silu", "sigmoid")):
            if ungated.eps is not None:
                yield GatedNormRecipe(ungated, signature, *form)


RECOGNISER = Recogniser(
    lambda module: norm.RECOGNISER.is_shaped_like(module) and _takes_two_inputs(module),
    lambda module: norm.RECOGNISER.is_expected(module) and _takes_two_inputs(module),
    _recognise,
)
