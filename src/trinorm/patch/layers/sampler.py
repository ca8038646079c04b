"""A sampler's method. Its denoiser stays prepared while it runs, and where we know its loop, ours takes its place."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.ops.reverse_step.api import reverse_step
from trinorm.patch import state
from trinorm.patch.call import OTHER_ARGUMENTS, Call, Declined, Inputs, Unserved, kernel_obstacle
from trinorm.patch.layers.denoiser import DenoiserRecipe
from trinorm.patch.layers.sampling import sampled
from trinorm.patch.proof.loops import IN_FP32, Loop, described, prove_loop
from trinorm.patch.proof.shapes import mapped, tensors_in
from trinorm.patch.proof.terms import Terms
from trinorm.patch.recipe import Examiner, Recipe, Recogniser
from trinorm.patch.signature import Missing, Signature
from trinorm.runtime.internals import on_fresh_thread
from trinorm.runtime.torch.tracing import is_traced, needs_reference

_MOST_FORMS = 256


class Sampler(NamedTuple):
    name: str  # the model's
    method: str
    denoiser: str  # the child
    loop: Loop | None = None  # without one, the model's own always runs

    def recogniser(self) -> Recogniser:
        def is_shaped_like(module: nn.Module) -> bool:
            return self.denoiser in module._modules and hasattr(type(module), self.method)

        def candidates(module: Any, judge: Examiner) -> Iterator[SamplerRecipe]:
            child = judge.verdict(module._modules[self.denoiser])
            if not isinstance(child, DenoiserRecipe) or child.model.name != self.name:
                return
            if self.loop:
                signature = judge.signature(module, 1, self.method)
            else:
                own = state.own_method(type(module), self.method)
                signature = Signature.of(self.method, own, lambda self, any_input: None, 1, ())
            outline = judge.outline(module, module._modules)
            yield SamplerRecipe(signature=signature, outline=outline, sources={}, model=self)

        return Recogniser(is_shaped_like, lambda module: False, candidates)


@dataclass(frozen=True, kw_only=True)
class SamplerRecipe(Recipe):
    covers_children = False
    checked_calls = ()

    model: Sampler

    @property
    def description(self) -> str:
        return f"{self.model.name}'s sampler"

    @property
    def _loop(self) -> Loop:
        assert self.model.loop is not None
        return self.model.loop

    def claim(self) -> Any:
        return self.model.name

    def samples(self) -> Iterator[Inputs]:
        yield from ()

    def terms(self, twin: Any, given: Inputs) -> Terms:
        return self._loop.terms(twin)[0]

    def fall_back(self, own: Any, module: Any, args: Any, kwargs: Any, declined: Declined) -> Any:
        if torch.compiler.is_compiling():
            return own(module, *args, **kwargs)
        return sampled(lambda run: own(module, *args, **kwargs))

    def shortcut(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiling: bool) -> Any:
        if is_traced() or needs_reference():
            return Declined("it is under a transform or a tracer")
        if self.model.loop is None:
            return sampled(lambda run: self.signature.function(module, *args, **kwargs))
        given = self.signature.bind(args, kwargs)
        if given is None or any(isinstance(each, Missing) for each in given.values()):
            return OTHER_ARGUMENTS
        if declined := self._loop.objection(module, given) or _obstacle(given) or self._disproved(module, given):
            return declined
        result = self.compute(call := Call(module, given, {}, IN_FP32, False))
        state.calls_of(module)[call.outcome] += 1
        return result

    def compute(self, call: Call) -> Any:
        def step(*args: Any, **kwargs: Any) -> Tensor:
            """Random numbers have been drawn by then, so where no kernel can be built, the reference must serve."""
            try:
                return call.launch(reverse_step, *args, **kwargs)
            except Unserved:
                return reverse_step(*args, **kwargs)

        with torch.no_grad():
            return sampled(lambda run: self._loop.sample(call.module, call.given, run, step))

    def _disproved(self, module: Any, given: Inputs) -> Declined | None:
        key, parts = (id(type(module)), described(given, with_shapes=True)), {"": vars(module)}
        proof = next((each for each in self.proofs.get(key, ()) if each.guards.hold(parts)), None)
        if proof is None:
            blanks = mapped(lambda each: torch.empty(each.shape, dtype=each.dtype, device="meta"), given)
            proving = functools.partial(prove_loop, self, self._loop, self.model.denoiser, module, blanks)
            proof = on_fresh_thread(proving, torch.device("cpu"))
            if len(self.proofs) >= _MOST_FORMS:
                self.proofs.clear()
            self.proofs[key] = [proof]
        return proof.verdict if isinstance(proof.verdict, Declined) else None


def _obstacle(given: Inputs) -> Declined | None:
    device = tensors_in(given)[0].device
    if device.type in ("cuda", "cpu") and (
        torch.is_autocast_enabled(device.type) or torch.get_default_dtype() != torch.float32
    ):
        return Declined("its loop is not in fp32")
    reason = kernel_obstacle(device)
    return Declined(reason) if reason else None
