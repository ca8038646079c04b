"""A block of triangle updates, triangle attention and a transition, with its dropout and sums inside the kernels."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from trinorm.nn.children import is_dropping
from trinorm.patch import state
from trinorm.patch.call import NOT_PLAIN, Call, Declined, Inputs, Manner, Unserved
from trinorm.patch.layers.linear_maps import NEEDS_GRADIENT, LayerRecipe
from trinorm.patch.layers.triangle_attention import AttentionRecipe, whole_keys
from trinorm.patch.proof.form import Blank, dense
from trinorm.patch.proof.outcome import Outcome
from trinorm.patch.proof.probe import Probe
from trinorm.patch.proof.shapes import tensors_in
from trinorm.patch.proof.terms import Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.proof.watch import Called
from trinorm.patch.recipe import Examiner, Recipe, Recogniser
from trinorm.patch.spare import is_given_away

UPDATES = ("tri_mul_out", "tri_mul_in")
ATTENTIONS = ("tri_att_start", "tri_att_end")
TRIANGLES = (*UPDATES, *ATTENTIONS)
ROWS, COLUMNS = -3, -2

_LENGTH = 5
# A sample of each role, before any channels.
_SHAPES = {
    "pair": (2, _LENGTH, _LENGTH),
    "pair_mask": (2, _LENGTH, _LENGTH),
    "single": (2, _LENGTH),
    "mask": (2, _LENGTH),
    "msa": (2, 3, _LENGTH),
    "msa_mask": (2, 3, _LENGTH),
}
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class PairBlock(NamedTuple):
    """One model's block, written as calls to `Steps.add`. Its other children are called as the model calls them."""

    name: str
    # The forward's tensors in order, each with its role: "pair", "single" or "msa", or one of their masks.
    inputs: dict[str, str]
    # From the block, its steps, its arguments, and the pair representation and mask that the steps take.
    forward: Callable[[Any, "Steps", Inputs, Tensor, Any], Any]
    steps: tuple[str, ...]
    dropouts: tuple[str, ...] = ()  # children that draw the scales
    single_width: Callable[[Any], int] = lambda block: 4  # for a sample, where the block checks it
    # For each child whose result is not like its first argument: from that and the block's arguments, a result like it.
    results: Mapping[str, Callable[[Tensor, Inputs], Any]] = {}
    shared: tuple[str, ...] = ("dropout",)  # see `Terms`
    idle: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    objection: Callable[[Inputs, bool], Declined | None] = lambda given, needs_gradient: None

    def recogniser(self) -> Recogniser:
        def is_shaped_like(module: nn.Module) -> bool:
            return module._modules.keys() >= {*self.steps, *self.dropouts}

        return Recogniser(is_shaped_like, is_shaped_like, lambda module, judge: _candidates(self, module, judge))


@dataclass(frozen=True, kw_only=True)
class BlockRecipe(Recipe):
    """A manner has the dtype of the pair representation, and as its details, those of the dropout's draws."""

    options = ("memory",)
    covers_children = False
    tolerance = 1e-3

    block: PairBlock
    steps: dict[str, LayerRecipe]
    others: tuple[str, ...]  # the children that are called
    single_width: int
    names: dict[str, str]  # of the arguments, by role

    @property
    def description(self) -> str:
        return f"pair block, {self.block.name}"

    @property
    def needs(self) -> tuple[str, ...]:
        return self.block.steps

    def claim(self) -> Any:
        return self.block.name, self.block.forward.__qualname__, [step.claim() for step in self.steps.values()]

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        for name in self.block.inputs:
            if not (given[name] is None or isinstance(given[name], Tensor)):
                return NOT_PLAIN
        if needs_gradient and given.get("inplace_safe"):
            return NEEDS_GRADIENT
        z, mask = self._pairs(given)
        for step in self.steps.values():
            if declined := step.misfit(z, mask):
                return declined
        return self.block.objection(given, needs_gradient)

    def compute(self, call: Call) -> Any:
        z, mask = self._pairs(call.given)
        z = z if z.dtype == call.manner.dtype else z.to(call.manner.dtype)
        return self.block.forward(call.module, Steps(self, call), call.given, z, mask)

    def terms(self, twin: Any, given: Inputs) -> Terms:
        inputs = {
            name: dict.fromkeys(step.signature.inputs, given[self.names["pair"]]) for name, step in self.steps.items()
        }
        each = [step.terms(None, inputs[name]) for name, step in self.steps.items()]
        return Terms(
            frozenset().union(*(terms.operations for terms in each)),
            tuple(constant for terms in each for constant in terms.constants),
            any(terms.masks_logits for terms in each),
            {name: length for terms in each for name, length in terms.lengths.items()},
            frozenset(self.block.shared),
            frozenset(self.block.idle),
        )

    def called(self, given: Inputs) -> Called:
        def result_of(name: str) -> Callable[[Tensor], Any]:
            return lambda x: self.block.results[name](x, given) if name in self.block.results else x

        return {name: result_of(name) for name in self.others}

    def samples(self) -> Iterator[Inputs]:
        widths = {"pair": next(iter(self.steps.values())).width, "single": self.single_width, "msa": self.single_width}
        yield {
            name: dense(*_SHAPES[role], *[widths[role]] if role in widths else []) for role, name in self.names.items()
        }

    def draw(self, probe: Probe, name: str, blank: Blank) -> Tensor:
        if name == self.names.get("mask"):
            # A token that is masked would leave whole rows of pairs without a key.
            return probe.mask(blank.shape) if "pair_mask" in self.names else torch.ones(blank.shape)
        return super().draw(probe, name, blank) if "mask" in name else probe.normal(blank.shape)

    def manners(self, own: Outcome) -> Iterable[Manner]:
        shape = own.given[self.names["pair"]].shape
        draws = tuple(DTYPES.index(event[2]) for event in own.watch.events if not event[0].startswith("child"))
        results = [each for each in tensors_in(own.result) if each.shape == shape]
        if not results:
            raise Unfit("it returns no pair representation")
        return [Manner(each.dtype, draws) for each in results]

    def _pairs(self, given: Inputs) -> tuple[Any, Tensor | None]:
        names = self.names
        if "pair_mask" in names:
            return given[names["pair"]], given[names["pair_mask"]]
        tokens = given[names["mask"]] if "mask" in names else None
        return given[names["pair"]], None if tokens is None else tokens.unsqueeze(-1) * tokens.unsqueeze(-2)


class Steps:
    def __init__(self, recipe: BlockRecipe, call: Call) -> None:
        self._recipe, self._call, self._draws = recipe, call, 0
        self._spares_memory = state.options_of(call.module).get("memory") == "low" and not call.needs_gradient
        self._own: Tensor | None = None  # the last result, which nobody else has seen
        self._keys: tuple[Any, Any] = (None, None)  # a mask, and the keys that it keeps

    def next_draws_dtype(self) -> torch.dtype:
        """In which the model makes its next draw. Its random numbers and their rounding depend on it."""
        details, self._draws = self._call.manner.details, self._draws + 1
        return DTYPES[details[self._draws - 1]] if self._draws <= len(details) else torch.float32

    def drawn_by(self, layer: nn.Module, z: Tensor, shared: int) -> Tensor | None:
        """The scale that this dropout multiplies by, which is what it makes of ones."""
        if not any(isinstance(part, nn.Dropout) and is_dropping(part) for part in layer.modules()):
            return None
        return layer(z.new_ones(shared_along(z, shared), dtype=self.next_draws_dtype()))  # type: ignore[no-any-return]

    def add(
        self,
        name: str,
        z: Tensor,
        mask: Tensor | None,
        scale: Tensor | None = None,
        *,
        inplace: bool = False,
        transposed: bool = False,
        transpose_bias: bool = False,
    ) -> Tensor:
        """`z + scale * child(z, mask)`. If `transposed`, all three are so for this step, and then the result."""
        call, step = self._call, self._recipe.steps[name]
        child, flags = call.module._modules[name], {"transpose_bias": True} if transpose_bias else {}
        keywords = {**step.keywords(flags, call.manner), **state.options_of(child), "add_input": True}
        if transposed:
            keywords["node"] = "starting" if keywords["node"] == "ending" else "ending"
        if scale is not None:
            scale = keywords["update_scale"] = scale.transpose(-3, -2) if transposed else scale
        keeps = mask
        if isinstance(step, AttentionRecipe):
            self._keys = self._keys if self._keys[0] is mask else (mask, whole_keys(mask))
            keeps = self._keys[1]
        is_spare = not call.needs_gradient and is_given_away(call.module, z)
        overwrites = inplace or is_spare or (self._spares_memory and z is self._own)
        try:
            y = step.apply(call, z, call.weights[name], keeps, **keywords, inplace=overwrites)
        except Unserved:
            # Random numbers may have been drawn, so the block goes on, around the child's own forward.
            update = self._own_update(step, child, z, mask, flags, transposed)
            update = update if scale is None else update * scale
            return z.add_(update) if inplace else (z + update).to(z.dtype)
        if not is_compiling() and state.CALLS in child.__dict__:
            child.__dict__[state.CALLS][call.outcome] += 1
        if self._spares_memory and not overwrites:
            self._own = y
        return y

    def _own_update(self, step: LayerRecipe, child: Any, z: Tensor, mask: Any, flags: Inputs, transposed: bool) -> Any:
        given, chunks = self._call.given, self._recipe.signature.chunks
        sizes = [given[name] for name in chunks if type(given[name]) is int]
        chunked = {"chunk_size": min(sizes)} if sizes and "chunk_size" in step.signature.chunks else {}
        inputs = (z.transpose(-3, -2), None if mask is None else mask.mT) if transposed else (z, mask)
        update = child(*inputs[: len(step.signature.inputs)], **flags, **chunked)
        return update.transpose(-3, -2) if transposed else update


def shared_along(z: Tensor, dim: int) -> list[int]:
    shape = list(z.shape)
    shape[dim] = 1
    return shape


def _candidates(block: PairBlock, module: Any, judge: Examiner) -> Iterator[BlockRecipe]:
    signature = judge.signature(module, len(block.inputs))
    if signature.inputs != tuple(block.inputs):
        return
    steps: dict[str, Any] = {name: judge.verdict(module._modules[name]) for name in block.steps}
    for name, step in steps.items():
        fits = isinstance(step, LayerRecipe) and not step.formula.get("add_input")
        if not fits or step.takes_pairs != name.startswith("tri_") or ("node" in step.formula) != ("_att" in name):
            raise Unfit(f"its child {name} is not switched to an operation that can add its input")
    others = tuple(name for name in state.children(module) if name not in (*block.steps, *block.dropouts))
    yield BlockRecipe(
        signature=signature,
        outline=judge.outline(module, called=others, switched=block.steps),
        sources={name: tuple(source.under(name) for source in step.sources[""]) for name, step in steps.items()},
        block=block,
        steps=steps,
        others=others,
        single_width=block.single_width(module),
        names={role: name for name, role in block.inputs.items()},
    )
