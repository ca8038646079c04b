"""A stack of Pairformer layers, in inference. One plan and one CUDA graph serve all its layers, on one copy of `z`.

With a 16-bit `precision`, that copy is in fp16. An overflow never leaves a residual sum again, so the last layer's
result shows it, and the stack then runs anew in the model's dtype. A capture cannot wait for that, and keeps fp32.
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
from trinorm.patch import state
from trinorm.patch.call import Call, Declined, Inputs, Manner, Unserved
from trinorm.patch.layers.pair_block import Steps
from trinorm.patch.layers.stack_layer import StackLayer, StackLayerRecipe, recipe_of_layer, single_dtype
from trinorm.patch.layers.survey import UNLIKE, Survey, survey
from trinorm.patch.proof.chain import layers_form
from trinorm.patch.proof.form import Form
from trinorm.patch.proof.guards import Guards, Proof
from trinorm.patch.proof.prove import prove
from trinorm.patch.proof.reads import Reads
from trinorm.patch.proof.terms import Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Examiner, Recipe, Recogniser
from trinorm.patch.spare import is_given_away
from trinorm.runtime.arithmetic import autocast_on
from trinorm.runtime.plan.capture import rival_thread
from trinorm.runtime.stacks import in_turn
from trinorm.runtime.torch.tracing import is_capturing, is_traced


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

    @property
    def _container(self) -> str:
        return self.paths[0].partition(".")[0]

    def claim(self) -> Any:
        return self.layer.claim()

    def samples(self) -> Iterator[Inputs]:
        yield from ()

    def terms(self, twin: Any, given: Inputs) -> Terms:
        return Terms(frozenset())

    def shortcut(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiling: bool) -> Any:
        return self.signature.function(module, *args, **kwargs) if runs_singly(module) else None

    def own_proof(self, module: nn.Module, form: Form, may_compute: Callable[[bool], bool]) -> Proof:  # type: ignore[override]
        """Of its loop, and of its first layer. Each call's survey shows that the others are like that one."""
        reads, first = Reads(needs_gradient=False), module.get_submodule(self.paths[0])
        parts = {"": vars(module), self._container: vars(module._modules[self._container])}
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
            verdict = verdict if prove(self.layer, first, later, may_compute).verdict == verdict else UNLIKE

        def of_first(names: Sequence[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
            return tuple((f"{self.paths[0]}.{path}".rstrip("."), name) for path, name in names)

        own = inner._replace(attributes=of_first(inner.attributes), unregistered=of_first(inner.unregistered))
        guards = _StackGuards(*map(operator.add, reads.guards(parts), own))
        guards.of_layer = inner._replace(readers=(), read_values=[])
        return Proof(guards, verdict)

    def compute(self, call: Call) -> Any:
        surveyed, dtype = self._survey(call), call.manner.dtype
        spent = (*self.layer.layer.spent(call.given), *["z"] * is_given_away(call.module, call.given["z"]))
        through_layers = functools.partial(self._through_layers, call, surveyed, spent)
        # Beside pairs that it may overwrite, a narrow copy would take more memory.
        is_narrow = surveyed.options["precision"] in ("bfloat16", "float16") and dtype == torch.float32 and not spent
        z, s = through_layers(torch.float16 if is_narrow and can_wait() else dtype)
        self._draw(call)
        if z.dtype != dtype and has_overflowed(z):
            del z
            z, s = through_layers(dtype)
        return self.layer.results(z.to(dtype), s)

    def draw_only(self, call: Call) -> None:
        """Use up the random numbers of a call whose result nobody needs."""
        list(self._survey(call).weights())
        self._draw(call)

    def _survey(self, call: Call) -> Survey:
        layers = call.module._modules[self._container]
        for part in layers.modules() if state.CHECK in vars(call.module) else ():
            if failed := getattr(vars(part).get(state.CHECK), "declined", None):
                raise Unserved(failed.reason)
        return survey(layers, self.layer, call.guards.of_layer, call.given["z"].device)

    def _draw(self, call: Call) -> None:
        """Nothing reads the numbers, so on a GPU the generator skips those of all layers but one."""
        z, count = call.given["z"], len(self.paths)
        if z.is_cuda and not is_capturing() and rival_thread() is None:
            start = (generator := torch.cuda.default_generators[z.device.index]).get_offset()
            self.layer.layer.draw(Steps(self.layer, call), z)
            generator.set_offset(start + count * (generator.get_offset() - start))
        else:
            for _ in range(count):
                self.layer.layer.draw(Steps(self.layer, call), z)

    def _through_layers(
        self, call: Call, surveyed: Survey, spent: Sequence[str], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        layer, given = self.layer, call.given
        # Once an input has been overwritten, the call can no longer be declined.
        weights = list(surveyed.weights()) if spent else surveyed.weights()
        z = _to_work_on(given["z"], dtype, "z" in spent)
        s = _to_work_on(given["s"], single_dtype(call.manner), "s" in spent) if layer.single else None
        inputs = layer.inputs(given, z, s, call.weights)
        settled = PAIRFORMER.check(inputs, autocast_on(z), *layer.arguments(**surveyed.options))
        with contextlib.closing(_prepared(call, inputs, settled)) as step:
            torch.autograd.graph.increment_version([z] if s is None else [z, s])
            for own in weights:
                step(own)
        return z, given.get("s") if s is None else s


class _StackGuards(Guards):
    of_layer: Guards  # what each layer must have, with paths from there


def can_wait() -> bool:
    return not is_capturing()


def has_overflowed(z: Tensor) -> bool:
    return not z.sum(dtype=torch.float32).isfinite()


def runs_singly(module: nn.Module) -> bool:
    """Whether a call is one for the layers themselves, which is no news for the report."""
    return module.training or torch.is_grad_enabled() or is_traced()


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
    layer = recipe_of_layer(stack.layer, layers[0], judge)
    paths = [f"{stack.layers}.{name}" for name in layers._modules]
    switched = {f"{paths[0]}.{part}".rstrip(".") for part in (*layer.paths, stack.layer.within)}
    yield StackRecipe(
        signature=judge.signature(module, len(stack.layer.block.inputs)),
        outline=judge.outline(module, called=set(paths[1:]), switched=switched),
        sources={part: tuple(each.under(paths[0]) for each in own) for part, own in layer.sources.items()},
        layer=layer,
        paths=tuple(paths),
    )
