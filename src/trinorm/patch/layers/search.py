"""Finds the role of each norm and linear map in a module by trying them all. Names play no part."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trinorm.patch import state
from trinorm.patch.call import Manner
from trinorm.patch.layers.linear_maps import LayerRecipe
from trinorm.patch.layers.norm import NormRecipe, one_tensor
from trinorm.patch.proof.compare import Bench, compute
from trinorm.patch.proof.form import Form
from trinorm.patch.proof.outcome import error
from trinorm.patch.proof.prove import searched
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Examiner
from trinorm.patch.weights import Source

Found = TypeVar("Found", bound=LayerRecipe)

# A wrong role gives an error near one. This only has to tell that from rounding.
_TOLERANCE = 0.03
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


class Search:
    """What one call of a stand-in shows: the norms in their order, and the linear maps that read the first."""

    def __init__(self, unknown: LayerRecipe, module: nn.Module, form: Form) -> None:
        self.unknown, self._module, self._form = unknown, module, form
        self._sources = {source.path: source for source in unknown.sources[""]}
        shapes = {path: _weight_shape(part) for path, part in state.descendants(module) if path in self._sources}
        self._bench = Bench(unknown, module, form, torch.float32)
        calls: dict[str, tuple[Tensor, Tensor]] = {}
        self._y = one_tensor(self._bench.own(calls))
        if not shapes.keys() <= calls.keys():
            raise Unfit("it does not call each of its layers")
        self.norms = {path: shapes[path][0] for path in calls if len(shapes.get(path, ())) == 1}
        # In any order, since some read it transposed.
        normalized = calls[next(iter(self.norms))][1].flatten().msort()
        linears = {path: shape for path, shape in shapes.items() if len(shape) == 2}
        self.readers = {
            path: each for path, each in linears.items() if torch.equal(calls[path][0].flatten().msort(), normalized)
        }
        if len(self.readers) != len(linears) - 1:
            raise Unfit("its linear maps do not all read its normalized input, but for the last")
        (self._out,) = linears.keys() - self.readers.keys()
        self.out_shape = linears[self._out]

    def guesses(
        self, norms: Iterable[str], out: str, rows: Mapping[str, int], formulas: list[dict[str, Any]], **traits: Any
    ) -> Iterator[LayerRecipe]:
        """With these roles for the norms and the last map, each way to deal the roles in `rows` to the readers."""
        roles = zip([*self.norms, self._out], [*norms, out], strict=True)
        fixed = [self._sources[path]._replace(roles=(role,)) for path, role in roles]
        for order in itertools.permutations(rows):
            remaining, sources = order, list(fixed)
            for path, (count, _) in self.readers.items():
                blocks = count // rows[remaining[0]] if remaining else 0
                mine, remaining = remaining[:blocks], remaining[blocks:]
                if not mine or any(rows[role] * len(mine) != count for role in mine):
                    break
                sources.append(self._sources[path]._replace(roles=mine))
            else:
                for formula in () if remaining else formulas:
                    whole = {**self.unknown.formula, **formula}
                    yield replace(self.unknown, sources={"": tuple(sources)}, formula=whole, traits=traits)

    def fits(self, guess: LayerRecipe) -> bool:
        ours = compute(guess, self._bench.twin, self._bench.inputs(), Manner(torch.float32))
        return error(self._y, ours) <= _TOLERANCE

    def chunks_skip_children(self) -> bool:
        """Boltz's chunks are slices of the children's weights."""
        chunked = self._form._replace(
            arguments=self._form.arguments | dict.fromkeys(self.unknown.signature.chunks, 1 << 16)
        )
        calls: dict[str, tuple[Tensor, Tensor]] = {}
        Bench(self.unknown, self._module, chunked, torch.float32).own(calls)
        return self._out not in calls


def find(
    kind: type[Found], module: nn.Module, judge: Examiner, guesses: Callable[[Search], Iterable[LayerRecipe]], what: str
) -> Found:
    """The first guess that gives the module's result."""
    outline, signature = judge.outline(module), judge.signature(module, 2)
    if state.tensors(module):
        raise Unfit("it holds tensors of its own")
    if not signature.inputs:
        raise Unfit("its forward does not name its input")
    parts = {path: part for path, part in state.descendants(module) if _weight_shape(part)}
    norms = {path: _norm(path, judge.verdict(part)) for path, part in parts.items() if len(_weight_shape(part)) == 1}
    epsilons = {norm.eps for norm in norms.values()}
    if len(epsilons) != 1:
        raise Unfit("its norms have different epsilons")
    sources = [
        norms[path].sources[""][0]._replace(path=path) if path in norms else _linear(path, part)
        for path, part in parts.items()
    ]
    common = {
        "signature": signature,
        "outline": outline,
        "sources": {"": tuple(sources)},
        "formula": {"eps": epsilons.pop()},
    }

    failures = []
    # Any norm may be the first, and so have the input's width.
    for width in dict.fromkeys(_weight_shape(parts[path])[0] for path in norms):
        unknown = kind(width=width, has_cuequivariance=find_spec("cuequivariance_torch") is not None, **common)  # type: ignore[arg-type]
        try:
            return _first_fitting(unknown, module, guesses, what)
        except Unfit as unfit:
            failures.append(unfit)
    # An error tells only that the width was the wrong one.
    raise min(failures, key=lambda unfit: unfit.__cause__ is not None)


def _first_fitting(unknown: Found, module: nn.Module, guesses: Any, what: str) -> Found:
    form = Form.sample(unknown.signature, next(unknown.samples()))

    def try_all() -> Any:
        search = Search(unknown, module, form)
        for guess in filter(search.fits, guesses(search)):
            return guess.sources[""], guess.formula, guess.traits
        raise Unfit(f"it does not compute {what}")

    sources, formula, traits = searched(unknown, module, form, try_all)
    found = tuple(Source(path, weight, bias, tuple(roles)) for path, weight, bias, roles in sources)
    return replace(unknown, sources={"": found}, formula=formula, traits=traits)


def _norm(path: str, verdict: Any) -> NormRecipe:
    if type(verdict) is not NormRecipe:
        raise Unfit(f"its child {path} does not fit: {verdict if isinstance(verdict, str) else 'it is no plain norm'}")
    if not verdict.center or verdict.sources[""][0].weight is None or verdict.weight_offset or verdict.eps is None:
        raise Unfit(f"its child {path} is not a plain LayerNorm with a weight")
    return verdict


def _linear(path: str, part: nn.Module) -> Source:
    held = state.tensors(part)
    if "weight" not in held or not held.keys() <= {"weight", "bias"}:
        raise Unfit(f"its child {path} is not a plain linear map")
    return Source(path, "weight", "bias" if "bias" in held else None, ())


def _weight_shape(part: nn.Module) -> torch.Size:
    held = [tensor for tensor in part._parameters.values() if tensor is not None and not nn.parameter.is_lazy(tensor)]
    return max((tensor.shape for tensor in held), key=len, default=torch.Size())
