"""A stack of Pairformer layers, in inference. One plan and one CUDA graph serve all its layers, on one copy of `z`.

With a 16-bit `precision`, that copy is in fp16. An overflow never leaves a residual sum again, so the last layer's
result shows it, and the stack then runs anew in the model's dtype. A capture cannot wait for that, and gets bf16.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.ops.pairformer.api import PAIRFORMER
from trinorm.ops.pairformer.parts import ROLES
from trinorm.patch import state
from trinorm.patch.call import Call, Declined, Inputs, Manner
from trinorm.patch.layers.pair_block import Steps
from trinorm.patch.layers.stack_layer import StackLayer, StackLayerRecipe, recipe_of_layer, single_dtype
from trinorm.patch.proof.chain import layers_form
from trinorm.patch.proof.form import Form
from trinorm.patch.proof.guards import ABSENT, Guards, Proof
from trinorm.patch.proof.prove import prove
from trinorm.patch.proof.reads import Reads
from trinorm.patch.proof.terms import Terms
from trinorm.patch.proof.twin import parts_of
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Examiner, Recipe, Recogniser
from trinorm.patch.spare import is_given_away
from trinorm.runtime.arithmetic import autocast_on
from trinorm.runtime.plan.cache import describe
from trinorm.runtime.stacks import in_turn
from trinorm.runtime.torch.tracing import is_capturing, is_traced

_UNLIKE = Declined("its layers differ")


class PairStack(NamedTuple):
    layers: str  # the child that holds them
    layer: StackLayer

    def recogniser(self) -> Recogniser:
        def is_shaped_like(module: nn.Module) -> bool:
            layers = module._modules.get(self.layers)
            if not isinstance(layers, nn.ModuleList) or not layers or len(module._modules) > 1:
                return False
            return layers[0]._modules.keys() >= {*self.layer.single, self.layer.within or self.layer.block.steps[0]}

        return Recogniser(is_shaped_like, lambda module: False, lambda module, judge: _candidates(self, module, judge))


@dataclass(frozen=True, kw_only=True)
class StackRecipe(Recipe):
    """Its layers stay switched, and serve any call that it leaves to its own forward. Their options are its own."""

    covers_children = False

    layer: StackLayerRecipe
    paths: tuple[str, ...]  # of the layers

    @property
    def description(self) -> str:
        return f"pair stack, {self.layer.block.name}"

    def claim(self) -> Any:
        return self.layer.claim()

    def samples(self) -> Iterator[Inputs]:
        yield from ()

    def terms(self, twin: Any, given: Inputs) -> Terms:
        return Terms(frozenset())

    def shortcut(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiling: bool) -> Any:
        return self.signature.function(module, *args, **kwargs) if runs_singly(module) else None

    def draw_only(self, call: Call) -> None:
        """Use up the random numbers of a call whose result nobody needs."""
        for _ in self.paths:
            self.layer.layer.draw(Steps(self.layer, call), call.given["z"])

    def own_proof(self, module: nn.Module, form: Form, may_compute: Callable[[bool], bool]) -> Proof:  # type: ignore[override]
        """The first layer's proof holds for each other one that has the same of all that it read."""
        parts, reads, first = parts_of(module), Reads(needs_gradient=False), module.get_submodule(self.paths[0])
        carried = self.layer.results("z", "s")  # type: ignore[arg-type]
        try:
            called = layers_form(self, module, form, reads, self.layer.signature, self.paths, carried)
        except Unfit as unfit:
            return Proof(reads.guards(parts), Declined(str(unfit)))
        if declined := self.layer.objection(_on_meta(called), False):
            return Proof(reads.guards(parts), declined)
        inner, verdict = prove(self.layer, first, called, may_compute)
        # Later layers get the first one's dtypes.
        if isinstance(verdict, Manner) and (later := _with_dtypes(called, verdict)) != called:
            verdict = verdict if prove(self.layer, first, later, may_compute).verdict == verdict else _UNLIKE

        def in_every_layer(names: Sequence[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
            return tuple((f"{layer}.{path}".rstrip("."), name) for layer in self.paths for path, name in names)

        attributes, values = in_every_layer(inner.attributes), inner.attribute_values * len(self.paths)
        if (found := [parts[path].get(name, ABSENT) for path, name in attributes]) != values:
            values, verdict = found, _UNLIKE
        own = attributes, inner.readers, values, inner.read_values, in_every_layer(inner.unregistered)
        return Proof(Guards(*map(operator.add, reads.guards(parts), own)), verdict)

    def compute(self, call: Call) -> Any:
        weights, options, dtype = self._weights(call), self._options(call.module), call.manner.dtype
        if weights is None or options is None:
            return _UNLIKE
        spent = (*self.layer.layer.spent(call.given), *["z"] * is_given_away(call.module, call.given["z"]))
        through_layers = functools.partial(self._through_layers, call, weights, options, spent)
        # Beside pairs that it may overwrite, a narrow copy would take more memory.
        if options["precision"] not in ("bfloat16", "float16") or dtype != torch.float32 or spent:
            return self.layer.results(*through_layers(dtype))
        can_wait = not is_capturing()
        z, s = through_layers(torch.float16 if can_wait else torch.bfloat16)
        if can_wait and not z.sum(dtype=torch.float32).isfinite():
            del z
            z, s = through_layers(dtype, draws=False)
        return self.layer.results(z.to(dtype), s)

    def _weights(self, call: Call) -> list[list[Tensor]] | None:
        """Each layer's, in the operation's order, if all are laid out alike."""
        groups, count = list(call.weights.values()), len(self.layer.paths)
        first = zip(self.layer.sources, groups, strict=False)
        roles = [[role for role in ROLES[part] if role in own] for part, own in first]
        if list(map(len, groups)) != list(map(len, roles)) * len(self.paths):
            return None
        getters = [operator.itemgetter(*each) for each in roles]
        weights = [
            [weight for get, own in zip(getters, groups[at : at + count], strict=True) for weight in get(own)]
            for at in range(0, len(groups), count)
        ]
        layouts = list(map(describe, weights))
        return weights if layouts[1:] == layouts[:-1] else None

    def _options(self, module: nn.Module) -> dict[str, str | None] | None:
        """Those of its layers' parts, if they have one precision."""
        options = [state.options_of(functools.reduce(_child, names, module)) for names in self._parts]
        precision, *others = {each.get("precision") for each in options}
        is_low = any(each.get("memory") == "low" for each in options)
        return None if others else {"precision": precision, "memory": "low" if is_low else None}

    @functools.cached_property
    def _parts(self) -> list[list[str]]:
        return [f"{layer}.{part}".split(".") for layer in self.paths for part in self.layer.paths]

    def _through_layers(
        self, call: Call, weights: Any, options: Inputs, spent: Sequence[str], dtype: torch.dtype, draws: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        layer, given = self.layer, call.given
        z = _to_work_on(given["z"], dtype, "z" in spent)
        s = _to_work_on(given["s"], single_dtype(call.manner), "s" in spent) if layer.single else None
        inputs = layer.inputs(given, z, s, dict(zip(layer.sources, call.weights.values(), strict=False)))
        settled = PAIRFORMER.check(inputs, autocast_on(z), *layer.arguments(**options))
        with contextlib.closing(_prepared(call, inputs, settled)) as step:
            torch.autograd.graph.increment_version([z] if s is None else [z, s])
            for own in weights:
                if draws:
                    layer.layer.draw(Steps(layer, call), z)
                step(own)
        return z, given.get("s") if s is None else s


def runs_singly(module: nn.Module) -> bool:
    """Whether a call is one for the layers themselves, which is no news for the report."""
    return module.training or torch.is_grad_enabled() or is_traced()


def _child(module: Any, name: str) -> Any:
    return module._modules[name]


def _on_meta(form: Form) -> Inputs:
    return form.arguments | {n: torch.empty(it.shape, dtype=it.dtype, device="meta") for n, it in form.blanks.items()}


def _with_dtypes(form: Form, manner: Manner) -> Form:
    dtypes = {"z": manner.dtype, "s": single_dtype(manner)}
    changed = {name: each._replace(dtype=dtypes[name]) for name, each in form.blanks.items() if name in dtypes}
    return form._replace(arguments=form.arguments | changed)


def _to_work_on(x: Tensor, dtype: torch.dtype, is_spent: bool) -> Tensor:
    if is_spent and x.dtype == dtype and x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _prepared(call: Call, inputs: Inputs, options: Any) -> Any:
    """Until it returns, nothing has been drawn or overwritten."""

    def pair_stack(z: Tensor) -> Any:
        return in_turn(PAIRFORMER, inputs, options)

    try:
        return call.launch(pair_stack, inputs["z"])
    except torch.OutOfMemoryError:
        if options.low_memory:
            raise
    return _prepared(call, inputs, options._replace(low_memory=True))


def _candidates(stack: PairStack, module: Any, judge: Examiner) -> Iterator[StackRecipe]:
    layers = module._modules[stack.layers]
    layer, paths = (
        recipe_of_layer(stack.layer, layers[0], judge),
        [f"{stack.layers}.{name}" for name in layers._modules],
    )
    parts = (*layer.paths, stack.layer.within)

    def likeness(each: nn.Module) -> Any:
        return state.configuration(each), [id(judge.verdict(each.get_submodule(path))) for path in parts]

    if any(likeness(each) != likeness(layers[0]) for each in layers):
        raise Unfit(_UNLIKE.reason)
    switched = {f"{path}.{part}".rstrip(".") for path in paths for part in parts}
    yield StackRecipe(
        signature=judge.signature(module, len(stack.layer.block.inputs)),
        outline=judge.outline(module, switched=switched),
        sources={
            f"{path}.{part}": tuple(each.under(path) for each in own)
            for path in paths
            for part, own in layer.sources.items()
        },
        layer=layer,
        paths=tuple(paths),
    )
