"""A block that updates an alignment and the pairs from each other, with its dropout and sums inside the kernels."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from trinorm.patch import state
from trinorm.patch.call import Call, Declined, Inputs, Manner, Unserved
from trinorm.patch.layers.alignment import AlignmentRecipe
from trinorm.patch.layers.linear_maps import NEEDS_GRADIENT, LayerRecipe
from trinorm.patch.layers.pair_block import BlockRecipe, PairBlock, Steps
from trinorm.patch.proof.form import Blank
from trinorm.patch.proof.outcome import Outcome
from trinorm.patch.proof.shapes import tensors_in
from trinorm.patch.proof.terms import Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Examiner, Recogniser
from trinorm.patch.spare import given_away


class MsaBlock(NamedTuple):
    """A pair block whose forward gets `MsaSteps`, and the children of those. A stack's last block may lack some."""

    pairs: PairBlock  # its `steps` are those on the pairs alone, and there may be none
    outer_product: str | None = None
    average: str | None = None
    transition: str | None = None  # of the alignment

    def recogniser(self) -> Recogniser:
        def is_shaped_like(module: nn.Module) -> bool:
            return module._modules.keys() >= {*self.pairs.steps, self.outer_product or self.average}

        return Recogniser(is_shaped_like, is_shaped_like, lambda module, judge: _candidates(self, module, judge))


@dataclass(frozen=True, kw_only=True)
class MsaBlockRecipe(BlockRecipe):
    """The last of a manner's details says whether the block widens a 16-bit alignment to fp32."""

    msa_block: MsaBlock
    msa_steps: dict[str, AlignmentRecipe]

    @property
    def description(self) -> str:
        return f"pair block with an alignment, {self.block.name}"

    @property
    def needs(self) -> tuple[str, ...]:
        return *self.steps, *self.msa_steps

    def claim(self) -> Any:
        return super().claim(), [step.claim() for step in self.msa_steps.values()]

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        if needs_gradient and given.get("inplace_safe"):
            return NEEDS_GRADIENT
        (z, pair_mask), m = self._pairs(given), given[self.names["msa"]]
        msa_mask = given[self.names["msa_mask"]] if "msa_mask" in self.names else None
        if declined := self.block.objection(given, needs_gradient):
            return declined
        for step in self.msa_steps.values():
            if declined := step.misfit(m, z, pair_mask if step.averages else msa_mask):
                return declined
        for name in self.block.steps:
            if declined := self.steps[name].misfit(z, pair_mask):
                return declined
        return None

    def compute(self, call: Call) -> Any:
        z, mask = self._pairs(call.given)
        z = z if z.dtype == call.manner.dtype else z.to(call.manner.dtype)
        return self.block.forward(call.module, MsaSteps(self, call), call.given, z, mask)

    def terms(self, twin: Any, given: Inputs) -> Terms:
        terms = super().terms(twin, given)
        for own in (step.terms(None, {}) for step in self.msa_steps.values()):
            terms = terms._replace(
                operations=terms.operations | own.operations,
                constants=(*terms.constants, *own.constants),
                masks_logits=terms.masks_logits or own.masks_logits,
                shared=terms.shared | own.shared,
            )
        return terms

    def samples(self) -> Iterator[Inputs]:
        blanks: dict[str, Blank] = {}
        for step in self.msa_steps.values():
            m, z, mask = step.blanks()
            blanks |= {"msa": m, "pair": z, "pair_mask" if step.averages else "msa_mask": mask}
        blanks.setdefault("pair_mask", z._replace(shape=z.shape[:-1], order=z.order[:-1]))
        yield {name: blanks[role] for role, name in self.names.items()}

    def probed(self, twin: Any, given: Inputs) -> Inputs:
        given, step = super().probed(twin, given), self.msa_steps.get(self.msa_block.outer_product or "")
        if step is None or "msa_mask" not in self.names:
            return given
        return step.shallow(given, self.signature.chunks, self.names["msa"], self.names["msa_mask"])

    def manners(self, own: Outcome) -> Iterable[Manner]:
        m, z = own.given[self.names["msa"]], own.given[self.names["pair"]]
        # A block that only updates the alignment leaves the pairs as they are.
        of_pairs = super().manners(own if self.msa_block.outer_product else own._replace(result=z))
        widens = {int(each.dtype != m.dtype) for each in tensors_in(own.result) if each.shape == m.shape} or {0}
        return [Manner(each.dtype, (*each.details, flag)) for each in of_pairs for flag in sorted(widens)]


class MsaSteps(Steps):
    """Each step's `flags` follow the tensors in a call of the child itself, which is made if no kernel serves."""

    _recipe: MsaBlockRecipe

    def update_alignment(
        self,
        m: Tensor,
        z: Tensor,
        pair_mask: Tensor | None,
        *flags: Any,
        scale: Tensor | None = None,
        transition_mask: Tensor | None = None,
        inplace: bool = False,
    ) -> Tensor:
        """`m + scale * average(m, z)`, and then the transition's sum."""
        call, (_, _, name, transition) = self._call, self._recipe.msa_block
        assert name is not None and transition is not None
        step = self._recipe.msa_steps[name]
        widens = call.manner.details[-1] and m.dtype.itemsize == 2
        dtype, inplace = (torch.float32, False) if widens else (m.dtype, inplace)

        def own(child: Any) -> Tensor:
            update = child(*(m, z, pair_mask)[: len(step.layer.inputs)], *flags)
            return _added(m.to(dtype), update if scale is None else update * scale, inplace)

        keywords: dict[str, Any] = {"add_input": True, "update_scale": scale, "inplace": inplace, "out_dtype": dtype}
        y = self._run(name, partial(step.average, m=m, z=z, mask=pair_mask, **keywords), own)
        # The sum lies sequences first in memory, and nobody else has seen it.
        y = self._transition(transition, step.sequences_first(y), transition_mask)
        return m if inplace else step.sequences_first(y)

    def update_pairs(self, m: Tensor, z: Tensor, msa_mask: Tensor | None, *flags: Any, inplace: bool = False) -> Tensor:
        """`z + outer_product(m)`."""
        name = self._recipe.msa_block.outer_product
        assert name is not None
        fused = partial(self._recipe.msa_steps[name].outer_product, m=m, mask=msa_mask, residual=z, inplace=inplace)
        y = self._run(name, fused, lambda child: _added(z, child(m, msa_mask, *flags), inplace))
        if self._spares_memory and not inplace:
            self._own = y
        return z if inplace else y

    def pass_on(self, child: nn.Module, z: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call a child on what `update_pairs` has made, which it may then overwrite."""
        with contextlib.nullcontext() if is_compiling() else given_away(child, z):
            return child(z, *args, **kwargs)

    def _transition(self, name: str, m: Tensor, mask: Tensor | None) -> Tensor:
        step, inplace = self._recipe.steps[name], not self._call.needs_gradient

        def fused(call: Call, weights: dict[str, Tensor], **options: Any) -> Tensor:
            return step.apply(call, m, weights, mask, **{**step.formula, "add_input": True}, inplace=inplace, **options)

        def own(child: Any) -> Tensor:
            y: Tensor = self._own_update(step, child, m, mask, {}, False)
            return (m.copy_(y) if inplace else y) if step.formula["add_input"] else _added(m, y, inplace)

        return self._run(name, fused, own)

    def _run(self, name: str, fused: Callable[..., Tensor], own: Callable[[Any], Tensor]) -> Tensor:
        call, child = self._call, self._call.module._modules[name]
        try:
            y = fused(call, call.weights[name], **state.options_of(child))
        except Unserved:
            # Random numbers may have been drawn, so the block goes on, around the child's own forward.
            return own(child)
        if not is_compiling() and state.CALLS in child.__dict__:
            child.__dict__[state.CALLS][call.outcome] += 1
        return y


def _added(x: Tensor, update: Tensor, inplace: bool) -> Tensor:
    return x.add_(update) if inplace else (x + update).to(x.dtype)


def _candidates(block: MsaBlock, module: Any, judge: Examiner) -> Iterator[MsaBlockRecipe]:
    pairs, children = block.pairs, state.children(module)
    signature = judge.signature(module, len(pairs.inputs))
    if signature.inputs != tuple(pairs.inputs):
        return
    found: dict[str, Any] = {
        name: judge.verdict(children[name]) for name in (*pairs.steps, *block[1:]) if name in children
    }
    for name, step in found.items():
        if name in (block.outer_product, block.average):
            fits = isinstance(step, AlignmentRecipe) and step.averages == (name == block.average)
        else:
            fits = isinstance(step, LayerRecipe) and (name == block.transition or not step.formula.get("add_input"))
            fits = fits and step.takes_pairs == name.startswith("tri_") and ("node" in step.formula) == ("_att" in name)
        if not fits:
            raise Unfit(f"its child {name} is not switched to an operation that can add its input")
    others = tuple(name for name in children if name not in (*found, *pairs.dropouts))
    yield MsaBlockRecipe(
        signature=signature,
        outline=judge.outline(module, called=others, switched=tuple(found)),
        sources={name: tuple(source.under(name) for source in step.sources[""]) for name, step in found.items()},
        block=pairs,
        steps={name: step for name, step in found.items() if isinstance(step, LayerRecipe)},
        others=others,
        single_width=0,
        names={role: name for name, role in pairs.inputs.items()},
        msa_block=block,
        msa_steps={name: step for name, step in found.items() if isinstance(step, AlignmentRecipe)},
    )
