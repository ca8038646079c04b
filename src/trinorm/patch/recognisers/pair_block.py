"""A block of triangle updates, triangle attention and a transition, with its dropout and sums inside the kernels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from trinorm.nn.children import is_intercepted
from trinorm.patch import state
from trinorm.patch.layers import LayersRecipe, Ready
from trinorm.patch.outline import Outline
from trinorm.patch.probe import (
    Inputs,
    Probe,
    Unfit,
    agree,
    as_list,
    call,
    call_for_tensor,
    copies,
    overall_error,
    own_code,
)
from trinorm.patch.recipe import NEEDS_GRADIENT, NOT_PLAIN, OTHER_RESULT, Kind, Recipe, Recogniser, autocast_dtype
from trinorm.patch.recognisers.families import FAMILIES, Family, Steps
from trinorm.patch.signature import Signature
from trinorm.runtime.torch.tracing import PLAIN_TYPES

_LENGTH = 4
# Each role's usual number of dimensions, and how many of them count tokens.
_RANKS = {"pair": (4, 2), "pair_mask": (3, 2), "single": (3, 1), "mask": (2, 1), "msa": (4, 1), "msa_mask": (3, 1)}
_TOLERANCE = 1e-3
_OBSERVED_TOLERANCE = 0.05


@dataclass(frozen=True)
class BlockRecipe(Recipe):
    options = ("memory",)
    covers_children = False

    family: Family
    steps: dict[str, LayersRecipe]
    single_width: int | None
    signature: Signature
    outline: Outline

    @property
    def description(self) -> str:
        return f"pair block, {self.family.name}"

    @property
    def needs(self) -> tuple[str, ...]:
        return self.family.steps

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self.signature.bind(args, kwargs)
        if given is None:
            return "the call does not fit its signature"
        if objection := self.signature.objection(given, self.family.ignored):
            return objection
        tensors = [given[name] for name in self.family.inputs]
        if any(type(tensor) not in PLAIN_TYPES for tensor in tensors) or self._by_role(given, "pair") is None:
            return NOT_PLAIN
        z, mask = self._pairs(given)
        # Nothing may be drawn or overwritten until every step is known to be fused.
        parts = self.outline.untouched_parts(module, z.device)
        ready = parts if isinstance(parts, str) else self._prepare(module, z, mask)
        if isinstance(ready, str):
            return ready
        if given.get("inplace_safe") and any(each.needs_gradient(z, mask) for each in ready.values()):
            return NEEDS_GRADIENT
        forms = tuple(None if tensor is None else (tensor.dtype, tensor.dim()) for tensor in tensors)
        dtypes = tuple(each.dtype for each in ready.values())
        kind = (z.device, autocast_dtype(z), module.training, self.signature.flags(given), forms, dtypes)
        dtype = module._trinorm_manner(kind)
        if isinstance(dtype, str):
            return dtype
        return self.family.forward(module, _Fused(module, ready), given, z.to(dtype), mask)

    def observe(self, module: nn.Module, kind: Kind) -> torch.dtype | str:
        """The dtype of the pair representation that it returns, if the family's forward does all that it does."""
        device, _, _, flags, forms, updates = kind
        probe = Probe(device)
        inputs = {**self.draw(probe, forms), **dict(flags)}

        def outcome(forward: Any) -> tuple[list[Any], list[Any]]:
            """The results and what became of the inputs, and what must be exactly the same."""
            given = copies(inputs)
            with probe.seeded():
                tensors = [*as_list(forward(given)), *(given[name] for name in self.family.inputs)]
                return tensors, [probe.random_state().tolist(), *(getattr(each, "dtype", None) for each in tensors)]

        try:
            twin = probe.stand_in(module, None)
            own, own_facts = outcome(lambda given: call(twin, given))
            shape = self._by_role(inputs, "pair").shape
            dtype = next(each.dtype for each in own if each is not None and each.shape == shape)
            ours, our_facts = outcome(lambda given: self.define(twin, given, dtype, updates))
        except Unfit as unfit:
            return str(unfit)
        is_same = our_facts == own_facts and agree(ours, own, [_OBSERVED_TOLERANCE] * len(own), overall_error)
        return dtype if is_same else OTHER_RESULT

    def define(
        self, twin: nn.Module, inputs: Inputs, dtype: torch.dtype = torch.float32, updates: Iterable[torch.dtype] = ()
    ) -> Any:
        """The family's forward, on the children's own. Each of those has passed a probe of its own."""
        given = {**self.signature.defaults, **inputs}
        z, mask = self._pairs(given)
        with own_code(f"{self.family.name}'s forward"):
            return self.family.forward(twin, _Called(twin, self.steps, updates), given, z.to(dtype), mask)

    def draw(self, probe: Probe, forms: Any) -> dict[str, Any]:
        """Inputs with these dtypes and numbers of dimensions."""
        width = next(iter(self.steps.values())).width
        inputs: dict[str, Any] = dict.fromkeys(self.family.inputs)
        for (name, role), form in zip(self.family.inputs.items(), forms, strict=True):
            if form is not None:
                widths = () if "mask" in role else (width if role == "pair" else self.single_width or 1,)
                end = (_LENGTH,) * _RANKS[role][1] + widths
                shape = (2,) * (form[1] - len(end)) + end
                values = probe.normal(*shape) if widths else probe.switches(*shape, square=role == "pair_mask")
                inputs[name] = values.to(form[0]).requires_grad_(bool(widths) and torch.is_grad_enabled())
        return inputs

    def _by_role(self, given: Inputs, role: str) -> Any:
        for name, each in self.family.inputs.items():
            if each == role:
                return given[name]
        return None

    def _pairs(self, given: Inputs) -> tuple[Tensor, Tensor | None]:
        mask = self._by_role(given, "pair_mask")
        if "pair_mask" not in self.family.inputs.values() and (tokens := self._by_role(given, "mask")) is not None:
            mask = tokens.unsqueeze(-1) * tokens.unsqueeze(-2)
        return self._by_role(given, "pair"), mask

    def _prepare(self, module: Any, z: Tensor, mask: Tensor | None) -> dict[str, Ready] | str:
        steps = {}
        for name, probed in self.steps.items():
            child = module._modules.get(name)
            recipe = None if child is None else state.recipe_of(child)
            if type(recipe) is not type(probed) or recipe.formula != probed.formula:
                return f"its child {name} is replaced, wrapped or no longer switched"
            if is_intercepted(child, z.device):
                return f"its child {name} is hooked or offloaded"
            ready = recipe.prepare(child, z, mask if len(recipe.signature.inputs) > 1 else None)
            if isinstance(ready, str):
                return f"its child {name} falls back"
            steps[name] = ready
        return steps


class _Fused(Steps):
    def __init__(self, block: nn.Module, ready: dict[str, Ready]) -> None:
        self.block, self.ready = block, ready
        self.spares_memory = state.options_of(block).get("memory") == "low"
        self.own: Tensor | None = None  # the last result, which nobody else has seen

    def dtype(self, name: str) -> torch.dtype:
        return self.ready[name].dtype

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
        child: Any = self.block._modules[name]
        recipe, ready, options = state.recipe_of(child), self.ready[name], state.options_of(child)
        keywords = {**recipe.keywords({"transpose_bias": True} if transpose_bias else {}), **options, "add_input": True}
        if transposed:
            keywords["node"] = "starting" if keywords["node"] == "ending" else "ending"
        if scale is not None:
            keywords["update_scale"] = scale.transpose(-3, -2) if transposed else scale
        if self.spares_memory and z is self.own and not ready.needs_gradient(z, mask):
            inplace = True
        if not is_compiling():
            state.calls_of(child)[state.FUSED] += 1
        y: Tensor = recipe.operation(z, ready.weights, mask, **keywords, inplace=inplace)
        if self.spares_memory and not inplace:
            self.own = y
        return y


class _Called(Steps):
    def __init__(self, twin: nn.Module, recipes: dict[str, LayersRecipe], dtypes: Iterable[torch.dtype]) -> None:
        self.twin, self.recipes, self.dtypes = twin, recipes, dict(zip(recipes, dtypes, strict=False))

    def dtype(self, name: str) -> torch.dtype:
        return self.dtypes.get(name, torch.float32)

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
        recipe = self.recipes[name]
        if mask is not None and len(recipe.signature.inputs) < 2:
            raise Unfit(f"its child {name} takes no mask")
        seen = (z.transpose(-3, -2), None if mask is None else mask.mT) if transposed else (z, mask)
        flags = {"transpose_bias": True} if transpose_bias else {}
        update = call_for_tensor(self.twin.get_submodule(name), {**recipe.inputs(*seen), **flags})
        update = update if scale is None else update * scale
        update = update.transpose(-3, -2) if transposed else update
        # The kernels keep the dtype of `z`.
        return z.add_(update) if inplace else (z + update).to(z.dtype)


def _is_shaped_like(module: nn.Module) -> bool:
    return any(module._modules.keys() >= set(family.steps) for family in FAMILIES)


def _recognise(module: nn.Module, probe: Probe) -> BlockRecipe:
    twin, reasons = probe.stand_in(module), []
    for family in FAMILIES:
        signature = Signature.of(twin, len(family.inputs), family.switches)
        if signature.inputs == tuple(family.inputs) and module._modules.keys() >= {*family.steps, *family.dropouts}:
            try:
                return _proven(module, twin, probe, family, signature)
            except Unfit as unfit:
                reasons.append(unfit)
    raise reasons[0] if reasons else Unfit("it is no known pair block, so its modules are switched singly")


def _proven(module: Any, twin: nn.Module, probe: Probe, family: Family, signature: Signature) -> BlockRecipe:
    for name in family.unless:
        if getattr(module, name, False):
            raise Unfit(f"its {name} is set, so its modules are switched singly")
    steps = {name: probe.verdict(module._modules[name]) for name in family.steps}
    for name, step in steps.items():
        # The probe calls the children, so it would not see that a kernel cannot stand for one.
        fits = isinstance(step, LayersRecipe) and not step.formula.get("add_input")
        if not fits or step.takes_pairs != name.startswith("tri_") or ("node" in step.formula) != ("_att_" in name):
            raise Unfit(f"its child {name} is not switched to an operation that can add its input")
    norm = dict(state.descendants(twin)).get(family.single_norm or "")
    widths = [tensor.numel() for tensor in state.tensors(norm).values()] if norm else []
    recipe = BlockRecipe(family, steps, widths[0] if widths else None, signature, Outline.of(module, family.dropouts))
    inputs = recipe.draw(probe, [(torch.float32, _RANKS[role][0]) for role in family.inputs.values()])
    probe.compare(twin, inputs, recipe.define, _TOLERANCE, calls_children=True)
    return recipe


RECOGNISER = Recogniser(_is_shaped_like, _is_shaped_like, _recognise)
