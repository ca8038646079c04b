"""Whether all the layers of a stack are still like its first, and their weights.

To go through them part by part takes longer than their kernels do at 256 tokens. So that is done once, and later calls
only see that no part, hook, guarded attribute or weight's layout has changed, in loops that are all native code.
"""

import operator
import weakref
from collections.abc import Iterator, Sequence
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.nn.children import is_intercepted
from trinorm.ops.pairformer.parts import ROLES
from trinorm.patch import state
from trinorm.patch.call import NOT_PLAIN, Declined, Unserved
from trinorm.patch.layers.stack_layer import StackLayerRecipe
from trinorm.patch.proof.guards import Guards
from trinorm.runtime.plan.cache import describe

UNLIKE = Declined("its layers differ")
_TABLES = operator.itemgetter("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")
_LAYOUT: tuple[Any, ...] = (Tensor.data_ptr, Tensor.stride, Tensor.numel, operator.attrgetter("dtype"))

_surveys: "weakref.WeakKeyDictionary[nn.Module, Survey]" = weakref.WeakKeyDictionary()


def survey(layers: nn.ModuleList, recipe: StackLayerRecipe, guards: Guards, device: torch.device) -> "Survey":
    """`guards` hold for the first layer, and have its paths. Raises `Unserved`, as its `weights` may later."""
    known = _surveys.get(layers)
    if not (known and known.guards == guards and known.layers == list(layers) and known.seen[0].tensors()):
        known = _surveys[layers] = Survey(list(layers), recipe, guards, device)
    return known


class Survey:
    def __init__(self, layers: list[Any], recipe: StackLayerRecipe, guards: Guards, device: torch.device) -> None:
        self.layers, self.guards, self._recipe, self._device = layers, guards, recipe, device
        self._splits, self._order = _arrangement(recipe, recipe.tensors_used())
        self.seen = [first := self._look_at(layers[0], None)]
        self.seen += [self._look_at(layer, first) for layer in layers[1:]]
        precision, *others = {each.get("precision") for each in first.options}
        if others:
            raise Unserved("its layers' parts have different precisions")
        is_low = any(each.get("memory") == "low" for each in first.options)
        self.options = {"precision": precision, "memory": "low" if is_low else None}

    def weights(self) -> Iterator[Sequence[Tensor]]:
        """Each layer's, in the operation's order. It is checked in its turn, while the GPU works on the one before."""
        for index, layer in enumerate(self.layers):
            if not (own := self.seen[index].tensors()):
                # If this fails, the next call surveys all the layers before it starts on any.
                layers, self.layers = self.layers, []
                self.seen[index] = self._look_at(layer, self.seen[0])
                self.layers, own = layers, self.seen[index].unchecked()
            for at, count in self._splits:
                own += own[at].chunk(count)
            yield self._order(own)

    def _look_at(self, layer: Any, first: "_Seen | None") -> "_Seen":
        checked = self._recipe.outline.untouched_parts(layer, self._device)
        if isinstance(checked, Declined):
            raise Unserved(checked.reason)
        (parts, adapters), used = checked, self._recipe.tensors_used()
        if adapters or is_intercepted(layer) or any("forward" in each for each in parts.values()):
            raise Unserved("a layer is hooked, adapted or offloaded")
        if any(type(parts[path]["_parameters"].get(name)) is not nn.Parameter for path, name in used):
            raise Unserved(NOT_PLAIN.reason)
        seen = _Seen(layer, parts, self._recipe, self.guards)
        if not (seen.likeness == (first or seen).likeness and self.guards.hold(parts)):
            raise Unserved(UNLIKE.reason)
        return seen


class _Seen:
    """One layer as it was. It holds no weight, so one that is replaced or moved is freed."""

    def __init__(self, layer: nn.Module, parts: dict[str, Any], recipe: StackLayerRecipe, guards: Guards) -> None:
        self._modules, self._parts, used = list(layer.modules()), list(parts.values()), recipe.tensors_used()
        self._children = [each["_modules"] for each in self._parts if each["_modules"]]
        self._parameters = [each["_parameters"] for each in self._parts if each["_parameters"]]
        tables = (table for each in self._parts for table in (*_TABLES(each), each["_buffers"]))
        self._empty = [table for table in tables if not table]
        read = [*guards.attributes, *((path, name) for path in recipe.paths for name in (state.RECIPE, state.OPTIONS))]
        self._read = [parts[path] for path, _ in read], [name for _, name in read]
        self._weights = [parts[path]["_parameters"] for path, _ in used], [name for _, name in used]
        self._state, tensors = self._state_now(), self.unchecked()
        # A container could change in place.
        can_tell = not any(isinstance(value, list | dict | set) for value in guards.attribute_values)
        self._forms = _forms(tensors) if can_tell else None
        self.options = [parts[path][state.OPTIONS] for path in recipe.paths]
        self.likeness = type(layer), self.options, describe(tensors)

    def tensors(self) -> list[Tensor] | None:
        """Those that the layer uses, if nothing has changed."""
        now = self._state_now()
        if any(self._empty) or len(now) != len(self._state) or not all(map(operator.is_, now, self._state)):
            return None
        return tensors if _forms(tensors := self.unchecked()) == self._forms else None

    def unchecked(self) -> list[Tensor]:
        return list(map(operator.getitem, *self._weights))

    def _state_now(self) -> list[Any]:
        return [
            *map(type, self._modules),
            *map(len, self._parts),
            *chain.from_iterable(map(_TABLES, self._parts)),
            *chain.from_iterable(map(dict.values, self._children)),
            *map(type, chain.from_iterable(map(dict.values, self._parameters))),
            *map(dict.get, *self._read),
        ]


def _forms(tensors: list[Tensor]) -> list[list[Any]]:
    return [list(map(question, tensors)) for question in _LAYOUT]


def _arrangement(recipe: StackLayerRecipe, used: list[tuple[str, str]]) -> tuple[list[tuple[int, int]], Any]:
    """Which of the tensors `used` are split into how many, and a function that orders them and their pieces."""
    splits: list[tuple[int, int]] = []
    places: dict[tuple[str, str], int] = {}
    for part, sources in recipe.sources.items():
        for (path, *names, roles), kind in product(sources, ("weight", "bias")):
            if name := names[kind == "bias"]:
                index = used.index((path, name))
                first = len(used) + sum(count for _, count in splits) if len(roles) > 1 else index
                splits += [(index, len(roles))] * (len(roles) > 1)
                places |= {(part, f"{role}_{kind}"): first + at for at, role in enumerate(roles)}
    ordered = ((part, role) for part, roles in ROLES.items() for role in roles)
    return splits, operator.itemgetter(*(places[each] for each in ordered if each in places))
