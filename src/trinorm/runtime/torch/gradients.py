"""What a call saves, and its backward pass. Eager calls and the custom operators share both."""

import atexit
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.runtime import internals
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan import passes
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.plan.replay import Runner
from trinorm.runtime.torch.tracing import PLAIN_TYPES, are_plain_types, is_traced, needs_reference

# Each operation's operator for its backward pass: from the saved and upstream tensors, the shapes and the options.
traced_backward: dict[Operation, Callable[[list[Any], list[Shape | None], Any], list[Any]]] = {}


@atexit.register
def _let_autograd_finish() -> None:
    """After a backward pass has returned, a GPU's thread still has to free its Python objects, such as our `ctx`.

    If that thread first gets the GIL once Python is finalizing, the process aborts. Nothing says when it is done.
    """
    if torch.cuda.is_initialized():
        time.sleep(0.02)


class Saving:
    """What the backward pass knows of a kind of call, besides its tensors."""

    def __init__(self, operation: Operation, inputs: Tensors, options: Any, *, has_kept: bool = True) -> None:
        self.operation, self.options, self._has_kept = operation, options, has_kept
        self._shapes = [None if tensor is None else Shape(tensor.shape, tensor.dtype) for tensor in inputs.values()]
        known, saved = (*operation.inputs, *operation.outputs, *operation.kept), operation.saved_names(options)
        self._saved, self._names = [known.index(name) for name in saved], (*saved, *operation.upstream_names())
        self._sum = operation.sum_of and [known.index(name) for name in operation.sum_of]

    def save(self, ctx: Any, tensors: Sequence[Any], needed: Sequence[bool], constant: Sequence[Tensor] = ()) -> None:
        """`tensors` are the inputs, the outputs and what is kept."""
        ctx.saving = self
        ctx.set_materialize_grads(False)
        if self._sum and tensors[self._sum[0]] is not None and not (needed[self._sum[1]] or needed[self._sum[2]]):
            # Were the sum to need a gradient for a weight's sake, every later layer would compute one for it.
            constant = [*constant, tensors[self._sum[0]]]
        if constant:
            ctx.mark_non_differentiable(*constant)
        saved = [tensors[index] for index in self._saved]
        # Autograd cannot save what was made under `inference_mode`, such as the features of a frozen model.
        ctx.save_for_backward(*[t.clone() if t is not None and t.is_inference() else t for t in saved])

    def gradients(self, ctx: Any, upstream: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
        wanted = [shape if need else None for shape, need in zip(self._shapes, needed, strict=False)]
        if all([gradient is None for gradient in upstream]):
            return [None] * len(wanted)
        if not self._sum:
            return self._run(ctx, upstream, wanted)
        # The two have the same gradient, which is written twice only for two dtypes.
        _, first, second = self._sum
        if not (wanted[first] and wanted[second] and wanted[first].dtype == wanted[second].dtype):  # type: ignore[union-attr]
            return self._run(ctx, upstream, wanted)
        wanted[second] = None
        gradients = self._run(ctx, upstream, wanted)
        gradients[second] = gradients[first]
        return gradients

    def _unpacked(self, ctx: Any) -> Any:
        try:
            return ctx.saved_tensors
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            raise RuntimeError(
                f"a tensor that trinorm's {self.operation.name} read was overwritten before backward(), as by "
                "`h += layer(h)`. A module that keeps its own copy of its input allows that, but the fused one keeps "
                f"none. Write `h = h + layer(h)`, or leave the module unpatched. Torch says: {error}"
            ) from None

    def _run(self, ctx: Any, upstream: Sequence[Any], wanted: list[Shape | None]) -> list[Any]:
        operation, given = self.operation, [*self._unpacked(ctx), *upstream]

        def named() -> tuple[Any, ...]:
            shapes = dict(zip(operation.inputs, wanted, strict=True))
            return dict(zip(self._names, given, strict=True)), self.options, shapes

        is_batched = any([type(gradient) is Tensor and internals.lacks_storage(gradient) for gradient in upstream])
        if self._has_kept and not (torch.is_grad_enabled() or is_batched or needs_reference(given)):
            if is_traced():
                if operation in traced_backward and all(
                    type(tensor) in PLAIN_TYPES or internals.is_tracers_own(tensor) for tensor in given
                ):
                    return traced_backward[operation](given, wanted, self.options)
            elif are_plain_types(map(type, given)):
                internals.release_saved_tensors(ctx)
                try:
                    return passes.run_cached((self, *wanted), given, lambda: passes.backward(operation, *named()))
                except torch.OutOfMemoryError as error:
                    raise passes.out_of_memory(operation, error) from error
        gradients = operation.differentiate(*named())
        return [gradients.get(name) for name in operation.inputs]


def differentiable(saving: Saving, run: Runner) -> Callable[[list[Any]], Sequence[Any]]:
    """The plan inside an `autograd.Function`."""
    apply, step = _function(saving.operation), (saving, run)
    return lambda tensors: apply(step, *tensors)


@functools.cache
def _function(operation: Operation) -> Callable[..., Any]:
    output_count = len(operation.outputs)

    def forward(ctx: Any, step: tuple[Saving, Runner], *inputs: Any) -> Any:
        saving, run = step
        results = run([*inputs])
        saving.save(ctx, [*inputs, *results], ctx.needs_input_grad[1:])
        return tuple(results[:output_count])

    def backward(ctx: Any, *upstream: Any) -> Any:
        return None, *ctx.saving.gradients(ctx, upstream, ctx.needs_input_grad[1:])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    name = operation.name.title().replace("_", "")
    return internals.apply_to_plain_tensors(type(name, (torch.autograd.Function,), methods))
