"""A whole Pairformer layer, single track included. No module is switched to it: a stack proves its layers with it."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.ops.pairformer.api import PAIRFORMER
from trinorm.ops.pairformer.parts import PARTS, WEIGHTS
from trinorm.patch.call import Call, Inputs, Manner
from trinorm.patch.layers.pair_block import DTYPES, BlockRecipe, PairBlock, Steps
from trinorm.patch.layers.single_layer import SingleLayerRecipe
from trinorm.patch.layers.transition import TransitionRecipe
from trinorm.patch.layers.triangle_attention import whole_keys
from trinorm.patch.proof.outcome import Outcome
from trinorm.patch.proof.shapes import mapped, tensors_in
from trinorm.patch.proof.terms import Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.proof.watch import Called
from trinorm.patch.recipe import Examiner
from trinorm.patch.weights import Source
from trinorm.runtime.torch.tie import tie


class StackLayer(NamedTuple):
    """One model's layer, in evaluation. Its functions read only the arguments that its stack has too."""

    block: PairBlock  # the model's, with the layer's own inputs. Its steps are in the operation's order
    masks: Callable[[Inputs], Mapping[str, Tensor | None]]  # by part
    single: tuple[str, ...] = ()  # the paths of the attention, of the transition, and of any norm before the attention
    within: str = ""  # the child that is the block, if the layer is not
    single_in_fp32: bool = False  # even under autocast
    transpose_bias: bool = False
    draw: Callable[[Steps, Tensor], object] = lambda steps, z: None  # the random numbers that it uses up
    spent: Callable[[Inputs], tuple[str, ...]] = lambda given: ()  # the arguments that it overwrites


def pair_masks(mask: Tensor | None) -> dict[str, Tensor | None]:
    return dict.fromkeys(("outgoing", "incoming"), mask) | dict.fromkeys(("starting", "ending"), whole_keys(mask))


@dataclass(frozen=True, kw_only=True)
class StackLayerRecipe(BlockRecipe):
    """A manner has the dtype of the pair representation. Its details are the block's, then that of the single one."""

    layer: StackLayer
    single: tuple[Any, ...]  # the recipes of the attention and the transition, or none
    paths: tuple[str, ...]  # of the operation's parts

    def claim(self) -> Any:
        return super().claim(), self.layer[2:6], [each.claim() for each in self.single]

    def inputs(self, given: Inputs, z: Tensor, s: Any, weights: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        named |= {f"{part}_{role}": each for part, own in weights.items() for role, each in own.items()}
        if unknown := named.keys() - {*WEIGHTS}:
            raise Unfit(f"it has a {min(unknown)}, and the kernels have none")
        named |= {"z": z, "s": s} | {f"{part}_mask": mask for part, mask in self.layer.masks(given).items()}
        return {name: named.get(name) for name in PAIRFORMER.inputs}

    def arguments(self, precision: str | None = None, memory: str | None = None) -> tuple[Any, ...]:
        eps, heads = next(iter(self.steps.values())).formula["eps"], self.single[0].heads if self.single else 0
        return eps, self.layer.transpose_bias, heads, self.layer.single_in_fp32, precision, memory

    def results(self, z: Tensor, s: Tensor | None) -> Any:
        return (s, z) if "single" in self.names else z

    def compute(self, call: Call) -> Any:
        z, s = call.given["z"].to(call.manner.dtype), call.given["s"] if self.single else None
        s = None if s is None else s.to(z.dtype if z.dtype == torch.float64 else single_dtype(call.manner))
        self.layer.draw(Steps(self, call), z)
        inputs = self.inputs(call.given, z, s, call.weights)
        made: list[Tensor] = []

        def layer(z: Tensor) -> Tensor:
            made.extend(tie(PAIRFORMER)([z, *list(inputs.values())[1:]], self.arguments()))
            return made[0]

        z = call.launch(layer, z)
        return self.results(z, call.given.get("s") if s is None else made[1].as_subclass(Tensor))

    def terms(self, twin: Any, given: Inputs) -> Terms:
        pairs, single = super().terms(twin, given), [each.terms(None, given) for each in self.single]
        operations = pairs.operations.union(*(each.operations for each in single))
        return pairs._replace(
            operations=operations, constants=sum((each.constants for each in single), pairs.constants)
        )

    def called(self, given: Inputs) -> Called:
        return {}

    def has_products_in(self, dtype: torch.dtype, own: Outcome) -> bool:
        """Those of the single track come last, and may be narrower than trinorm's."""
        maps = sum(len(self.sources[part]) for part in list(PARTS)[-2:]) - 3 if self.single else 0
        dtypes = [step.context[2][0][0] for step in own.watch.steps if step.name == "linear"]
        pairs = dtypes[: len(dtypes) - maps] if self.layer.single_in_fp32 else dtypes
        return set(pairs) <= {dtype} and set(dtypes) <= {dtype, torch.float32}

    def manners(self, own: Outcome) -> Iterable[Manner]:
        single = DTYPES.index(tensors_in(own.result)[0].dtype)
        return [each._replace(details=(*each.details, single)) for each in super().manners(own)]


def single_dtype(manner: Manner) -> torch.dtype:
    return DTYPES[manner.details[-1]]


def recipe_of_layer(layer: StackLayer, module: Any, judge: Examiner) -> StackLayerRecipe:
    within = f"{layer.within}." * bool(layer.within)
    block = judge.verdict(module.get_submodule(layer.within))
    signature = judge.signature(module, len(layer.block.inputs))
    has_inputs = signature.inputs == tuple(layer.block.inputs)
    if not (isinstance(block, BlockRecipe) and block.block.forward is layer.block.forward and has_inputs):
        raise Unfit("its layers are not switched blocks of this model")
    single = tuple(judge.verdict(module.get_submodule(path)) for path in layer.single[:2])
    if single and not (isinstance(single[0], SingleLayerRecipe) and isinstance(single[1], TransitionRecipe)):
        raise Unfit("its single track is not switched")
    paths = (*(within + name for name in block.steps), *layer.single[:2])
    recipes: list[Any] = [*block.steps.values(), *single]
    sources = {
        part: tuple(each.under(path) for each in recipe.sources[""])
        for part, path, recipe in zip(PARTS, paths, recipes, strict=False)
    }
    for norm in layer.single[2:]:
        sources["single_attention"] += (Source(norm, "weight", "bias", ("norm",)),)
    outline, forward = judge.outline(module, switched=(*paths, layer.within)), signature.function
    stand_ins: Any = {**outline.stand_ins, f"{forward.__module__}.{forward.__qualname__}": _on_copies}
    return StackLayerRecipe(
        signature=signature,
        outline=outline._replace(stand_ins=stand_ins),
        sources=sources,
        block=layer.block,
        steps=block.steps,
        others=(),
        single_width=0,
        names={role: name for name, role in layer.block.inputs.items()},
        layer=layer,
        single=single,
        paths=paths,
    )


@functools.cache
def _on_copies(forward: Any) -> Any:
    """What a layer leaves in the inputs that it may overwrite is of no use to anyone, so only its results count."""

    def on_copies(self: nn.Module, first: Any, **given: Any) -> Any:
        if given.get("inplace_safe"):
            first, given = mapped(Tensor.clone, (first, given))
        return forward(self, first, **given)

    return on_copies
