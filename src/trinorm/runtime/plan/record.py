"""A plan is the allocations and launches of one kind of call. It is recorded once, on stand-ins, and then replayed.

A *stand-in* is a meta tensor with the shape, strides, dtype and alignment of a real one. Views of it cost a call
nothing: a launch needs only their addresses.
"""

import contextlib
import copy
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.runtime.backend import CannotServe, is_interpreting
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.driver import beside_captures
from trinorm.runtime.plan.graphs import runner_with_graphs
from trinorm.runtime.plan.launch import Launch, compile_together
from trinorm.runtime.plan.prepared import preparing
from trinorm.runtime.plan.replay import Function, Runner, Script, bind_context
from trinorm.runtime.signals import raise_if_interruption

# By name. One that is absent is None.
Tensors = Mapping[str, Any]


class Shape(NamedTuple):
    """A contiguous tensor that does not exist yet."""

    sizes: Sequence[int]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    """One pass over plain tensors, and the two ways to make it."""

    name: str
    planner: str  # "module:function". That takes the plan, stand-ins for `given` and for `results`, and the options
    reference: Callable[[Tensors, Any], Tensors]  # from `given` and the options to the results
    given: Tensors
    results: Mapping[str, Shape | str | None]  # a name is that of the given tensor which the result overwrites
    options: Any
    is_training: bool = False  # whether a backward pass will follow this one
    changing: tuple[str, ...] | None = None  # of a call that prepares a run: the given tensors that each step changes


class Plan:
    """Records what the call's planner does.

    `configs` holds each tunable kernel's configuration, by its tunable and key. Those that are given override the
    store's. `similar` gives the random passes on which the store may tune what is missing.
    """

    def __init__(
        self,
        call: Call,
        backend: str,
        facts: DeviceFacts,
        configs: Mapping[tuple[Any, Any], Any] | None = None,
        similar: Callable[[], Sequence[Any]] | None = None,
    ) -> None:
        self.backend, self.facts, self.configs, self.similar = backend, facts, dict(configs or {}), similar
        self.name, self.is_training = call.name, call.is_training
        self.is_provisional = False  # whether it serves this call alone
        # A planner with many short launches names the weight that tells one layer from another. It then trades memory
        # for the host's time, and each layer gets a CUDA graph.
        self.graph_owner: Tensor | None = None
        # Buffers that several stages need, from whichever comes first.
        self.common: dict[str, Tensor] = {}
        # Where a planner packs all its parts' weights in one launch: what they have asked for so far.
        self.pieces: list[Any] | None = None
        self._steps: list[Launch | Function] = []
        self._last_steps: list[Function] = []
        self._once: set[int] = set()  # the identities of steps
        self._buffers: list[Any] = [None if tensor is None else stand_in(tensor) for tensor in call.given.values()]
        self._given_count = len(self._buffers)
        self._given = {id(buffer.untyped_storage()) for buffer in self._buffers if buffer is not None}
        own = dict(zip(call.given, self._buffers, strict=True))
        self._changing = None if call.changing is None else [list(own).index(name) for name in call.changing]
        self._overwrites = any(isinstance(result, str) for result in call.results.values())
        with self.once():
            given = {n: self.copy(own[n]) if _is_lazy(tensor) else own[n] for n, tensor in call.given.items()}
        self._resolving = set(self._once)  # the copies of lazy inputs, which any other step may read
        results: dict[str, Any] = {}
        self._results: list[Any] = []
        for name, result in call.results.items():
            if isinstance(result, str):
                results[name] = given[result]
                if given[result] is not own[result]:
                    self._last_steps.append(Function(Tensor.copy_, (own[result], given[result])))
            else:
                results[name] = result and self.new(*result)
            self._results.append(own[result] if isinstance(result, str) else results[name])
        pkgutil.resolve_name(call.planner)(self, given, results, call.options)
        self._steps += reversed(self._last_steps)
        if self._overwrites:
            self._steps = [step.midway() if isinstance(step, Function) else step for step in self._steps]

    def require(self, condition: object, reason: str) -> None:
        """Pass the call on to the next back end, for this reason, unless the condition holds."""
        if not condition:
            raise CannotServe(reason)

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A contiguous buffer. It lives from its first use to its last.

        An in-place call allocates them all before its first step, so that running out of memory loses nothing. So a
        loop over blocks should reuse its buffers.
        """
        self._buffers.append(torch.empty(tuple(shape), dtype=dtype, device="meta"))
        return self._buffers[-1]

    @contextlib.contextmanager
    def once(self, *, first: bool = False) -> Iterator[None]:
        """A run takes the steps in here when it is prepared. Any other call takes them in turn, or `first` of all.

        They may use only the inputs that are not `changing`, and buffers that such steps began. No other step may
        overwrite what they wrote. But in `stacks.in_turn` they alone read the changing inputs, anew for each layer.
        """
        earlier = set(map(id, self._steps))
        yield
        self._once |= set(map(id, self._steps)) - earlier
        if first:
            self._steps.sort(key=lambda step: (id(step) not in self._resolving, id(step) in earlier))

    def part(self, planner: Callable[..., None], *arguments: Any) -> None:
        """Record another operation's steps. Where its Hopper kernels cannot serve, its portable ones do."""
        backend, steps, pieces = self.backend, self._steps.copy(), copy.copy(self.pieces)
        try:
            planner(self, *arguments)
        except CannotServe:
            if backend != "hopper":
                raise
            self.backend, self._steps, self.pieces = "triton", steps, pieces
            self._once &= set(map(id, steps))
            planner(self, *arguments)
        self.backend, self.common = backend, {}

    def launch(self, kernel: Any, grid: Sequence[int], *pointers: Any, **settings: Any) -> None:
        """The arguments are `Launch`'s."""
        self._steps.append(Launch(kernel, grid, self.facts, *pointers, **settings))

    def call(self, function: Callable[..., object], *tensors: Tensor | None) -> None:
        """Torch's own operations, which write into some of these tensors. What they return is dropped."""
        self._steps.append(Function(function, tensors))

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        copied = self.new(tensor.shape, dtype or tensor.dtype)
        # Between two kernels, a step of torch's would cut the graph in two.
        goes_first = (
            self.graph_owner is not None and not self._overwrites and id(tensor.untyped_storage()) in self._given
        )
        self._steps.insert(0 if goes_first else len(self._steps), Function(Tensor.copy_, (copied, tensor)))
        return copied

    def dense(self, tensor: Any) -> Any:
        """The tensor if it is None, or contiguous from a multiple of 16 bytes. Else such a copy."""
        return (
            tensor if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0) else self.copy(tensor)
        )

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A view where there is one, else a copy."""
        try:
            return tensor.view(tuple(shape))
        except RuntimeError as error:
            raise_if_interruption(error)
            return self.copy(tensor).view(tuple(shape))

    def write_back(self, result: Tensor, written: Tensor) -> None:
        """For a planner that writes to what may be a copy of a result: if so, copy it back after all other steps."""
        if written.untyped_storage() is not result.untyped_storage():
            self._last_steps.append(Function(Tensor.copy_, (result, written.view(result.shape))))

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self._steps if isinstance(step, Launch)]

    def build(self, meanwhile: Sequence[Launch] = ()) -> Runner:
        """Load every kernel, so that one which cannot be built is known before any runs. Others compile `meanwhile`."""
        device = self.facts.device
        if is_interpreting():
            from trinorm.runtime.verify.interpreter import fault

            cause = fault(any(buffer is not None and buffer.dtype == torch.bfloat16 for buffer in self._buffers))
            self.require(cause is None, f"Triton's interpreter {cause}")
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(), beside_captures(device):
            if device.type == "cuda":
                bind_context()
                if not is_interpreting():
                    compile_together([*self.launches, *meanwhile])
            for launch in self.launches:
                launch.build()

        script = Script(self._steps, self._buffers, self._given_count, self._results, device)
        if self._changing is not None:
            once = {index for index, step in enumerate(self._steps) if id(step) in self._once}
            return preparing(script, once, self._changing, self.name)
        run = script.runner(allocates_first=self._overwrites)
        if self.graph_owner is None or self._overwrites or device.type != "cuda":
            return run
        return runner_with_graphs(script, run, script.slot(self.graph_owner), self.name)


def stand_in(tensor: Tensor) -> Tensor:
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    reach = sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage = torch.empty(offset + reach + 1, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


def _is_lazy(tensor: Tensor | None) -> bool:
    """Whether its values are not in its memory: it has the negative bit, or is autograd's zeros, which have none."""
    if tensor is None or tensor.is_meta:
        return False
    return tensor.is_neg() or tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize
