"""Recognises a triangle module, and finds the role of each of its children by trying them all. Names play no part."""

import dataclasses
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.patch import state
from trinorm.patch.norm import NormRecipe, recognise_norm
from trinorm.patch.probe import Probe, Unfit, call, error, require_dense_tensors
from trinorm.patch.switch import own_class
from trinorm.patch.triangle import InPlace, Snapshot, Source, TriangleRecipe

_TOLERANCE = 1e-4
# A wrong role gives an error near one. This only has to tell that from TF32's rounding.
_SEARCH_TOLERANCE = 0.03
_LENGTH = 5
_SIDES = ("left", "right", "left_gate", "right_gate")


def claims_to_be_triangle(module: nn.Module) -> bool:
    """Whether a reader of the report expects this module in it."""
    return re.search(r"Tri(angle|angular)?Mul", type(module).__name__) is not None


def is_shaped_like_triangle(module: nn.Module) -> bool:
    """Two norms, and linear maps with as many weights as the update has. A wrapper counts as what it wraps."""
    if not 5 <= len(module._modules) <= 16:
        return False
    shapes = [shape for child in module.children() if (shape := _weight_shape(child))]
    widths = [shape[0] for shape in shapes if len(shape) == 1]
    if len(widths) != 2 or any(len(shape) not in (1, 2) for shape in shapes):
        return False
    weights = sum(shape.numel() for shape in shapes if len(shape) == 2)
    return any(weights - 5 * widths[0] * widths[1] == first * second for first in widths for second in widths)


def recognise_triangle(module: nn.Module, probe: Probe) -> TriangleRecipe:
    for name, child in module.named_children():
        if child._modules:
            raise Unfit(f"its child {name} is wrapped, or has submodules")
        if state.is_intercepted(child):
            raise Unfit(f"its child {name} is hooked")
        require_dense_tensors(child, f"its child {name}'s")
    if state.tensors(module) or not is_shaped_like_triangle(module):
        raise Unfit("it does not consist of two norms and the update's linear maps")

    twin = probe.stand_in(module).eval()
    norms = {name: _child_norm(name, child, probe) for name, child in twin.named_children() if _rank(child) == 1}
    if len({norm.eps for norm in norms.values()}) > 1:
        raise Unfit("its two norms have different epsilons")
    arguments, defaults = _signature(twin)
    order, out, x, mask, y = _watch_a_call(twin, norms, probe, masked=len(arguments) > 1)
    norm_in, norm_out = (norms[name] for name in order)
    assert norm_in.weight and norm_out.weight and norm_in.eps is not None

    fixed = (
        Source(order[0], norm_in.weight, norm_in.bias, ("norm_in",)),
        Source(order[1], norm_out.weight, norm_out.bias, ("norm_out",)),
        _linear_source(twin, out, ("out",)),
    )
    children = tuple((name, _snapshot(child)) for name, child in module.named_children())
    guesses = (
        TriangleRecipe(
            direction, gate, norm_in.eps, x.shape[-1], fixed + sources, _snapshot(module), children, arguments, defaults
        )
        for gate, sources in _assignments(twin, out)
        for direction in ("outgoing", "incoming")
    )
    with torch.no_grad():
        recipe = next((guess for guess in guesses if error(y, guess.define(x, twin, mask)) <= _SEARCH_TOLERANCE), None)
    if recipe is None:
        raise Unfit("it does not compute the triangle update")

    optional = mask is not None and arguments[1] in defaults
    for each in [mask, None] if optional else [mask]:
        others = [each][: len(arguments) - 1]
        probe.compare(twin, x, others, functools.partial(recipe.define, mask=each), _TOLERANCE)
    return dataclasses.replace(recipe, in_place=_in_place(recipe, twin, x, mask))


def _weight_shape(child: nn.Module) -> torch.Size:
    shapes = [tensor.shape for tensor in child.parameters() if not nn.parameter.is_lazy(tensor)]
    return max(shapes, key=len, default=torch.Size())


def _rank(child: nn.Module) -> int:
    return len(_weight_shape(child))


def _child_norm(name: str, child: nn.Module, probe: Probe) -> NormRecipe:
    try:
        norm = recognise_norm(child, probe)
    except Unfit as unfit:
        raise Unfit(f"its child {name} does not fit: {unfit}") from unfit.__cause__
    if not norm.center or norm.weight is None or norm.weight_offset or norm.eps is None:
        raise Unfit(f"its child {name} is not a plain LayerNorm with a weight")
    return norm


def _signature(twin: nn.Module) -> tuple[tuple[str, ...], dict[str, Any]]:
    parameters = list(inspect.signature(twin.forward).parameters.values())
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    if not named or named[0] is not parameters[0]:
        raise Unfit("its forward does not name its input")
    defaults = {each.name: each.default for each in named if each.default is not each.empty}
    return tuple(each.name for each in named), defaults


def _watch_a_call(
    twin: nn.Module, norms: dict[str, NormRecipe], probe: Probe, *, masked: bool
) -> tuple[list[str], str, Tensor, Tensor | None, Tensor]:
    """The norms in the order of their use, the output projection, and the call's input, mask and result."""
    calls: list[tuple[str, Tensor, Tensor]] = []
    hooks = [
        child.register_forward_hook(lambda _, args, y, name=name: calls.append((name, *args[:1], y.clone())))
        for name, child in twin.named_children()
    ]
    failures = []
    # Either norm may be the first, and so have the input's width.
    for norm in norms.values():
        assert norm.shape and norm.eps is not None
        x = probe.rows((2, _LENGTH, _LENGTH), norm.shape, (-4, 1))
        # Fractions and zeros. The second sample's are so small that the products' variance is near epsilon.
        mask = (probe.normal(2, _LENGTH, _LENGTH) + 1).relu() if masked else None
        if mask is not None:
            mask[1] *= norm.eps**0.25
        calls.clear()
        try:
            with torch.no_grad():
                y = call(twin, x.clone(), *[mask][:masked])
            break
        except Unfit as unfit:
            failures.append(unfit)
    else:
        raise failures[0]
    for hook in hooks:
        hook.remove()

    order = list(dict.fromkeys(name for name, *_ in calls if name in norms))
    normalized = next((output for name, *_, output in calls if name in norms), None)
    outs = {
        name
        for name, fed, *_ in calls
        if _rank(twin.get_submodule(name)) == 2
        and not (normalized is not None and torch.equal(fed.float(), normalized))
    }
    if len(order) != 2 or len(outs) != 1:
        raise Unfit("it does not call its children as the triangle update does")
    return order, outs.pop(), x, mask, y


def _linear_source(twin: nn.Module, name: str, roles: tuple[str, ...]) -> Source:
    held = state.tensors(twin.get_submodule(name))
    if "weight" not in held or not held.keys() <= {"weight", "bias"}:
        raise Unfit(f"its child {name} is not a plain linear map")
    return Source(name, "weight", "bias" if "bias" in held else None, roles)


def _assignments(twin: nn.Module, out: str) -> Iterator[tuple[str, tuple[Source, ...]]]:
    """Each way to deal the five roles that read the normalized input to blocks of rows, with its gate form."""
    shapes = {name: shape for name, child in twin.named_children() if len(shape := _weight_shape(child)) == 2}
    width, hidden = shapes.pop(out)
    if any(shape[1] != width for shape in shapes.values()):
        return
    for gate, roles in itertools.product(("after", "before"), itertools.permutations((*_SIDES, "out_gate"))):
        rows = {**dict.fromkeys(_SIDES, hidden), "out_gate": width if gate == "after" else hidden}
        remaining, sources = list(roles), []
        for name, (count, _) in shapes.items():
            blocks = count // rows[remaining[0]] if remaining else 0
            mine, remaining = tuple(remaining[:blocks]), remaining[blocks:]
            if not mine or any(rows[role] * len(mine) != count for role in mine):
                break
            sources.append(_linear_source(twin, name, mine))
        else:
            if not remaining:
                yield gate, tuple(sources)


def _snapshot(module: nn.Module) -> Snapshot:
    return Snapshot(own_class(module), tuple(state.settings(module).items()), state.empty_parameters(module))


def _in_place(recipe: TriangleRecipe, twin: nn.Module, x: Tensor, mask: Tensor | None) -> InPlace | None:
    if not {"inplace_safe", "_add_with_inplace"} <= set(recipe.arguments):
        return None
    overwrites = []
    with torch.no_grad():
        update = recipe.define(x, twin, mask)
        for add in (False, True):
            z = x.clone()
            try:
                y = call(twin, z, mask, inplace_safe=True, _add_with_inplace=add)
            except Unfit:
                return None
            overwrites.append(y.data_ptr() == z.data_ptr())
            if not error(y, update + x * add) <= _SEARCH_TOLERANCE or not (overwrites[-1] or torch.equal(z, x)):
                return None
    return InPlace(*overwrites)
