"""The triangle multiplicative update, with the in-place flags of OpenFold and its descendants."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.ops.triangle_multiply.api import triangle_multiply
from trinorm.ops.triangle_multiply.weights import TriangleWeights
from trinorm.patch.call import Call, Declined, Inputs, Manner
from trinorm.patch.layers.linear_maps import NEEDS_GRADIENT, LayerRecipe
from trinorm.patch.layers.norm import one_tensor
from trinorm.patch.layers.search import Search, find, shapes_of
from trinorm.patch.proof.outcome import Outcome
from trinorm.patch.proof.terms import LAYERS, Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Examiner, Recogniser

_SIDES = ("left", "right", "left_gate", "right_gate")


@dataclass(frozen=True, kw_only=True)
class TriangleRecipe(LayerRecipe):
    """A manner has a detail if the call overwrites its input."""

    options = ("precision", "memory")
    takes_pairs = True
    # With small weights the products' variance is near epsilon, where a factor before the second norm shows.
    weight_scales = (1, 0.1)

    averages: bool = False  # it divides the sum by the length

    @property
    def description(self) -> str:
        return f"triangle_multiply, {self.formula['direction']}" + ", averaged" * self.averages

    def claim(self) -> Any:
        return super().claim(), self.averages

    def apply(self, call: Call, x: Tensor, weights: dict[str, Tensor], mask: Any, **keywords: Any) -> Tensor:
        if self.averages:
            # The mask multiplies both factors.
            share = x.new_full(x.shape[-3:-1], x.shape[-2] ** -0.5, dtype=torch.promote_types(x.dtype, torch.float32))
            mask = share if mask is None else mask * share
        return call.launch(triangle_multiply, x, TriangleWeights(**weights), mask, **keywords)

    def keywords(self, given: Inputs, manner: Manner) -> dict[str, Any]:
        if not given.get("inplace_safe") or self._in_place_on_kernels(given) == "ignored":
            return self.formula
        return {**self.formula, "add_input": bool(given.get("_add_with_inplace")), "inplace": bool(manner.details)}

    def terms(self, twin: Any, given: Inputs) -> Terms:
        lengths = {"length": self.tensors(given)[0].shape[-2]} if self.averages else {}
        return Terms(LAYERS, (self.formula["eps"], self.width, self.traits.get("hidden", 1)), lengths=lengths)

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        if needs_gradient and given.get("inplace_safe") and not self._in_place_on_kernels(given):
            return NEEDS_GRADIENT
        return super().objection(given, needs_gradient)

    def probed(self, twin: Any, given: Inputs) -> Inputs:
        plain = super().probed(twin, given)
        return (
            {**plain, "inplace_safe": False} if "inplace_safe" in given and self._in_place_on_kernels(given) else plain
        )

    def manners(self, own: Outcome) -> Iterable[Manner]:
        y = one_tensor(own)
        return [Manner(y.dtype, (1,) * (y.data_ptr() == self.tensors(own.given)[0].data_ptr()))]

    def plain_flags(self, given: Inputs, needs_children: bool) -> dict[str, Any]:
        if not needs_children:
            return super().plain_flags(given, needs_children)
        # Every model's kernel path reads the children's weights, and so misses their hooks and adapters.
        return {flag.name: flag.plain for flag in self.signature.kernels if given[flag.name] != flag.plain}

    def call_changed(self, own: Any, module: Any, given: Inputs, changes: dict[str, Any]) -> Any:
        in_place = self._in_place_on_kernels(given)
        if not given.get("inplace_safe") or not in_place:
            return own(module, **{**given, **changes})
        update = own(module, **{**given, **changes, "inplace_safe": False})
        return self.tensors(given)[0] + update if in_place != "ignored" and given.get("_add_with_inplace") else update

    def _in_place_on_kernels(self, given: Inputs) -> str | None:
        for flag in self.signature.on_cuequivariance(given):
            return flag.in_place
        return None


def _is_shaped_like(module: nn.Module) -> bool:
    """Two norms, and linear maps with as many weights as the update has."""
    widths, linears = shapes_of(module)
    if len(widths) != 2:
        return False
    last = sum(shape.numel() for shape in linears) - 5 * widths[0] * widths[1]
    return any(last == first * second for first in widths for second in widths)


def _is_expected(module: nn.Module) -> bool:
    # Not a container that holds nothing but an update.
    is_flat = 5 <= len(module._modules) <= 16
    return re.search(r"Tri(angle|angular)?Mul", type(module).__name__) is not None or (
        is_flat and _is_shaped_like(module)
    )


def _guesses(search: Search) -> Iterator[LayerRecipe]:
    width, hidden = search.norms.values()
    for gate, gate_rows in (("after", width), ("before", hidden)) if search.out_shape == (width, hidden) else ():
        rows = {**dict.fromkeys(_SIDES, hidden), "out_gate": gate_rows}
        formulas = [{"direction": direction, "gate": gate} for direction in ("outgoing", "incoming")]
        yield from search.guesses(("norm_in", "norm_out"), "out", rows, formulas, hidden=hidden)


def _candidates(module: nn.Module, judge: Examiner) -> Iterator[TriangleRecipe]:
    if not _is_shaped_like(module):
        raise Unfit("it does not consist of two norms and the update's linear maps")
    yield (recipe := find(TriangleRecipe, module, judge, _guesses, "the triangle update"))
    yield replace(recipe, averages=True)


RECOGNISER = Recogniser(_is_expected, _is_expected, _candidates)
