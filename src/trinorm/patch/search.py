"""Finds the role of each norm and linear map in a module by trying them all. Names play no part."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trinorm.patch import state
from trinorm.patch.layers import LayersRecipe, Source
from trinorm.patch.outline import Outline
from trinorm.patch.probe import Inputs, Probe, Unfit, call_for_tensor, error, require_dense_tensors
from trinorm.patch.recognisers.norm import recognise_norm
from trinorm.patch.signature import Signature

Found = TypeVar("Found", bound=LayersRecipe)

_TOLERANCE = 1e-4
# A wrong role gives an error near one. This only has to tell that from TF32's rounding.
SEARCH_TOLERANCE = 0.03
_MOST_PARTS = 16


class Shapes(NamedTuple):
    norms: list[int]
    linears: list[torch.Size]


def shapes_of(module: nn.Module) -> Shapes:
    """Of the weights of a small module. Any other has none."""
    parts = [part for _, part in itertools.islice(state.descendants(module), _MOST_PARTS + 1)]
    shapes = [shape for part in parts if (shape := _weight_shape(part))]
    if len(parts) > _MOST_PARTS or any(len(shape) > 2 for shape in shapes):
        return Shapes([], [])
    return Shapes([shape[0] for shape in shapes if len(shape) == 1], [shape for shape in shapes if len(shape) == 2])


class Norm(NamedTuple):
    source: Source
    width: int


class Search:
    """A stand-in, and what one call of it shows: the norms in their order, and the linear maps that read the first."""

    def __init__(
        self,
        module: nn.Module,
        probe: Probe,
        recipe: type[LayersRecipe],
        draw: Callable[[int, float], tuple[Tensor, Tensor]],
    ) -> None:
        """`draw` makes an input and a mask from a width and an epsilon."""
        if state.tensors(module):
            raise Unfit("it holds tensors of its own")
        for path, part in state.descendants(module):
            require_dense_tensors(part, f"its child {path}'s")
        self.probe, self.outline = probe, Outline.of(module)
        self.twin = probe.stand_in(module).eval()
        self.signature = Signature.of(self.twin, 2, recipe.switches)
        parts = dict(state.descendants(self.twin))
        # Calls in which these drop anything keep the module's own forward.
        self.dropouts = tuple(path for path, part in parts.items() if type(part) is nn.Dropout)
        for path in self.dropouts:
            parts[path].p = 0.0  # type: ignore[assignment]
        self._linears = {path: shape for path, part in parts.items() if len(shape := _weight_shape(part)) == 2}
        norms = {path: self._norm(path, part) for path, part in parts.items() if len(_weight_shape(part)) == 1}
        epsilons = {eps for _, eps in norms.values()}
        if len(epsilons) != 1:
            raise Unfit("its norms have different epsilons")
        self.eps = epsilons.pop()

        calls = self._watch_first_call([norm.width for norm, _ in norms.values()], draw)
        self.norms = [norms[path][0] for path in calls if path in norms]
        if len(self.norms) != len(norms) or not self._linears.keys() <= calls.keys():
            raise Unfit("it does not call each of its layers")
        normalized = calls[self.norms[0].source.path][1].flatten()
        self.readers = {
            path: shape for path, shape in self._linears.items() if torch.equal(calls[path][0].flatten(), normalized)
        }
        if len(self.readers) != len(self._linears) - 1:
            raise Unfit("its linear maps do not all read its normalized input, but for the last")
        (out,) = self._linears.keys() - self.readers.keys()
        self.out, self.out_shape = out, self._linears[out]

    def guesses(
        self,
        recipe: type[Found],
        norms: Iterable[str],
        out: str,
        rows: Mapping[str, int],
        formulas: list[dict[str, Any]],
    ) -> Iterator[Found]:
        """With these roles for the norms and the last map, each way to deal the roles in `rows` to the readers."""
        fixed = [norm.source._replace(roles=(role,)) for norm, role in zip(self.norms, norms, strict=True)]
        fixed.append(self._source(self.out, (out,)))
        for roles in itertools.permutations(rows):
            remaining, sources = roles, list(fixed)
            for path, (count, _) in self.readers.items():
                blocks = count // rows[remaining[0]] if remaining else 0
                mine, remaining = remaining[:blocks], remaining[blocks:]
                if not mine or any(rows[role] * len(mine) != count for role in mine):
                    break
                sources.append(self._source(path, mine))
            else:
                for formula in () if remaining else formulas:
                    yield recipe(
                        {**formula, "eps": self.eps},
                        self.norms[0].width,
                        tuple(sources),
                        self.signature,
                        self.outline,
                        self.dropouts,
                    )

    def proven(self, guesses: Iterable[Found], what: str) -> Found:
        """The first guess that gives the watched call's result, if it passes the probe with a mask and without."""
        with torch.no_grad():
            fitting = (g for g in guesses if error(self.y, g.define(self.twin, self.inputs)) <= SEARCH_TOLERANCE)
            recipe = next(fitting, None)
        if recipe is None:
            raise Unfit(f"it does not compute {what}")
        self.compare(recipe)
        for name in self.signature.inputs[1:]:
            if name in self.signature.defaults:
                self.compare(recipe, **{name: None})
        return recipe

    def compare(self, recipe: LayersRecipe, **changes: Any) -> None:
        self.probe.compare(self.twin, {**self.inputs, **changes}, recipe.define, _TOLERANCE)

    def watch(self, inputs: Inputs) -> tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]:
        """The result, and in their order, the first input and output of each layer."""
        calls: dict[str, tuple[Tensor, Tensor]] = {}

        def note(path: str) -> Callable[..., None]:
            def hook(layer: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
                calls.setdefault(path, (next(iter([*args, *kwargs.values()])).clone(), y.clone()))

            return hook

        layers = [(path, part) for path, part in state.descendants(self.twin) if _weight_shape(part)]
        hooks = [layer.register_forward_hook(note(path), with_kwargs=True) for path, layer in layers]
        try:
            with torch.no_grad():
                return call_for_tensor(self.twin, inputs), calls
        finally:
            for hook in hooks:
                hook.remove()

    def _watch_first_call(self, widths: list[int], draw: Any) -> dict[str, tuple[Tensor, Tensor]]:
        failures = []
        # Any norm may be the first, and so have the input's width.
        for width in widths:
            self.inputs = dict(zip(self.signature.inputs, draw(width, self.eps), strict=False))
            try:
                self.y, calls = self.watch(self.inputs)
                return calls
            except Unfit as unfit:
                failures.append(unfit)
        raise failures[0]

    def _norm(self, path: str, part: nn.Module) -> tuple[Norm, float]:
        try:
            norm = recognise_norm(part, self.probe)
        except Unfit as unfit:
            raise Unfit(f"its child {path} does not fit: {unfit}") from unfit.__cause__
        if not norm.center or norm.weight is None or norm.shape is None or norm.weight_offset or norm.eps is None:
            raise Unfit(f"its child {path} is not a plain LayerNorm with a weight")
        return Norm(Source(path, norm.weight, norm.bias, ()), norm.shape[0]), norm.eps

    def _source(self, path: str, roles: tuple[str, ...]) -> Source:
        held = state.tensors(self.twin.get_submodule(path))
        if "weight" not in held or not held.keys() <= {"weight", "bias"}:
            raise Unfit(f"its child {path} is not a plain linear map")
        return Source(path, "weight", "bias" if "bias" in held else None, roles)


def _weight_shape(part: nn.Module) -> torch.Size:
    held = [tensor for tensor in part._parameters.values() if tensor is not None and not nn.parameter.is_lazy(tensor)]
    return max((tensor.shape for tensor in held), key=len, default=torch.Size())
