"""The triangle multiplicative update, with the in-place flags of OpenFold and its descendants."""

import dataclasses
import itertools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.ops.triangle_multiply.api import triangle_multiply
from trinorm.ops.triangle_multiply.weights import TriangleWeights
from trinorm.patch.layers import LayersRecipe
from trinorm.patch.probe import Inputs, Probe, Unfit, call, copies, error
from trinorm.patch.recipe import Recogniser
from trinorm.patch.search import SEARCH_TOLERANCE, Search, shapes_of
from trinorm.patch.signature import KERNEL_FLAGS, Flags

_LENGTH = 5
_SIDES = ("left", "right", "left_gate", "right_gate")


class InPlace(NamedTuple):
    """Whether `inplace_safe` overwrites the input, with the update alone and with `_add_with_inplace`."""

    with_update: bool
    with_sum: bool


@dataclass(frozen=True)
class TriangleRecipe(LayersRecipe):
    options = ("precision", "memory")
    takes_pairs = True
    switches = ("inplace_safe", "_add_with_inplace")

    in_place: InPlace | None = None  # None where no probe has shown what the flags do

    @property
    def description(self) -> str:
        return f"triangle_multiply, {self.formula['direction']}"

    @staticmethod
    def operation(x: Tensor, weights: dict[str, Tensor], mask: Tensor | None, **keywords: Any) -> Tensor:
        return triangle_multiply(x, TriangleWeights(**weights), mask, **keywords)

    def keywords(self, given: Inputs) -> dict[str, Any] | str:
        # Given cuEquivariance's kernels, OpenFold 3 returns the update alone, whatever the flags.
        if not given.get("inplace_safe") or given.get("use_cueq_triangle_kernels"):
            return self.formula
        add_input = bool(given.get("_add_with_inplace"))
        if keeps_input(given):
            return {**self.formula, "add_input": add_input}
        if self.in_place is None:
            return "no probe has shown what inplace_safe does"
        inplace = self.in_place.with_sum if add_input else self.in_place.with_update
        return {**self.formula, "add_input": add_input, "inplace": inplace}

    def probed_flags(self, given: dict[str, Any]) -> Flags:
        # A result in place has its input's dtype.
        return ()

    def through_children(self, given: Inputs) -> dict[str, Any]:
        # Every model's kernel path reads the children's weights, and so misses their hooks and adapters.
        return {name: plain for name, plain in KERNEL_FLAGS.items() if given.get(name, plain) != plain}

    def call_changed(self, forward: Any, module: nn.Module, given: Inputs, changes: dict[str, Any]) -> Any:
        if not given.get("inplace_safe") or not (keeps_input(given) or given.get("use_cueq_triangle_kernels")):
            return forward(module, **{**given, **changes})
        update = forward(module, **{**given, **changes, "inplace_safe": False})
        return self.tensors(given)[0] + update if keeps_input(given) and given.get("_add_with_inplace") else update


def keeps_input(given: Inputs) -> bool:
    """On cuEquivariance, OpenFold 2 and Protenix return a new tensor, even where they may work in place."""
    is_protenix = given.get("triangle_multiplicative") == "cuequivariance"
    return is_protenix or bool(given.get("use_cuequivariance_multiplicative_update"))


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


def _recognise(module: nn.Module, probe: Probe) -> TriangleRecipe:
    if not _is_shaped_like(module):
        raise Unfit("it does not consist of two norms and the update's linear maps")

    def draw(width: int, eps: float) -> tuple[Tensor, Tensor]:
        # Fractions and zeros. The second sample's are so small that the products' variance is near epsilon.
        mask = (probe.normal(2, _LENGTH, _LENGTH) + 1).relu()
        mask[1] *= eps**0.25
        return probe.rows((2, _LENGTH, _LENGTH), (width,), (-4, 1)).requires_grad_(), mask.requires_grad_()

    search = Search(module, probe, TriangleRecipe, draw)
    width, hidden = (norm.width for norm in search.norms)
    if search.out_shape != (width, hidden):
        raise Unfit("it does not compute the triangle update")
    guesses = [
        search.guesses(
            TriangleRecipe,
            ("norm_in", "norm_out"),
            "out",
            {**dict.fromkeys(_SIDES, hidden), "out_gate": rows},
            [{"direction": direction, "gate": gate} for direction in ("outgoing", "incoming")],
        )
        for gate, rows in (("after", width), ("before", hidden))
    ]
    recipe = search.proven(itertools.chain(*guesses), "the triangle update")
    return dataclasses.replace(recipe, in_place=_in_place(recipe, search))


@torch.no_grad()
def _in_place(recipe: TriangleRecipe, search: Search) -> InPlace | None:
    if len(recipe.signature.switches) != 2:
        return None
    x, overwrites = recipe.tensors(search.inputs)[0], []
    for add in (False, True):
        inputs = copies(search.inputs)
        try:
            y = call(search.twin, {**inputs, "inplace_safe": True, "_add_with_inplace": add})
        except Unfit:
            return None
        z = recipe.tensors(inputs)[0]
        overwrites.append(y.data_ptr() == z.data_ptr())
        if not error(y, search.y + x * add) <= SEARCH_TOLERANCE or not (overwrites[-1] or torch.equal(z, x)):
            return None
    return InPlace(*overwrites)


RECOGNISER = Recogniser(_is_expected, _is_expected, _recognise)
