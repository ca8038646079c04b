"""The stages of the forward pass, over any block of rows and columns.

`x`, `y` and the mask are `[B, I, J, ...]` with any strides, but dense channels. Between stages, values are *planes*:
dense, channel-first `[channels, B, I, J]`, with I and J padded to a multiple of 16.
"""

import math

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply import tunables
from trinorm.ops.triangle_multiply.backends import launch_module
from trinorm.ops.triangle_multiply.hopper_configs import suits_own_product
from trinorm.ops.triangle_multiply.packing import Packed, new_packed, packed_shapes
from trinorm.ops.triangle_multiply.spec import LENGTH_MULTIPLE, Spec
from trinorm.ops.triangle_multiply.weights import FlatWeights
from trinorm.runtime.allocate import empty
from trinorm.runtime.backend import Runner
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.launch import Launch
from trinorm.runtime.plans import PlanCache
from trinorm.runtime.sizes import round_up

_launches: PlanCache[Launch] = PlanCache()
_products: PlanCache[Runner] = PlanCache()


def batched(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`x` and its mask with one leading dimension. They are copied only where no view can do it."""
    shape = x.shape
    if len(shape) != 4:
        x = x.reshape(math.prod(shape[:-3]), *shape[-3:])
    if x.stride(-1) != 1:
        x = x.clone(memory_format=torch.contiguous_format)
    if mask is not None and (len(shape) != 4 or mask.shape != shape[:-1]):
        mask = mask.expand(shape[:-1]).reshape(x.shape[:-1])
    return x, mask


def layout(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.dtype, tensor.stride())


class Stages:
    """One back end's kernels for one `Spec` on one device."""

    def __init__(self, backend: str, spec: Spec, facts: DeviceFacts) -> None:
        self.backend, self.spec, self.facts = backend, spec, facts
        self._portable = launch_module("triton")
        self._launches = launch_module(backend)
        self._packed_shapes = packed_shapes(spec)

    def new_planes(self, channels: int, batch: int, rows: int, columns: int) -> Tensor:
        shape = (channels, batch, round_up(rows, LENGTH_MULTIPLE), round_up(columns, LENGTH_MULTIPLE))
        return empty(shape, self.spec.dtype, self.facts.device)

    def new_gates(self, batch: int, rows: int, columns: int) -> Tensor | None:
        """Planes for the output gate, where `project` stores it for `finish`."""
        return self.new_planes(self.spec.gate_width, batch, rows, columns) if self.spec.stores_gate else None

    def pack(self, weights: FlatWeights) -> Packed:
        weights = [None if weight is None else weight.contiguous() for weight in weights]
        key = (self, *[None if weight is None else weight.dtype for weight in weights])
        launch = _launches.get(key) or _launches.keep(key, self._portable.pack(self.spec, self.facts))
        packed = new_packed(self._packed_shapes, self.spec.dtype, self.facts.device)
        launch(*weights, *packed)
        return packed

    def project(
        self, x: Tensor, mask: Tensor | None, packed: Packed, planes: Tensor, gates: Tensor | None, side: str = "both"
    ) -> None:
        """Write `a` ("left"), `b` ("right") or `a` then `b` ("both") to `planes`, with zeros in the padding."""
        key = (self, side, x.shape, layout(x), layout(mask), planes.shape, gates is None)
        launch = _launches.get(key)
        if launch is None:
            config = tunables.PROJECT[self.backend].config(tunables.stage_key(self.spec, x, planes), self.facts)
            launch = self._launches.project(self.spec, self.facts, config, x, mask, planes, gates, side)
            _launches.keep(key, launch)
        launch(x, mask, packed.inputs, packed.vectors, planes, gates)

    def contract(self, a: Tensor, b: Tensor, t: Tensor, incoming: bool, scale: float) -> None:
        """`t = scale * Σk a·b`, for planes of any group of channels."""
        self.multiply_planes(a, incoming, b, not incoming, t, scale)

    def multiply_planes(self, a: Tensor, flip_a: bool, b: Tensor, flip_b: bool, t: Tensor, scale: float = 1.0) -> None:
        """`t = scale * a @ b` for each plane, with either factor transposed."""
        key = (self, flip_a, flip_b, scale, a.shape, b.shape, a.stride(), b.stride(), t.stride())
        run = _products.get(key) or _products.keep(key, self._plan_product(a, flip_a, b, flip_b, t, scale))
        run(a, b, t)

    def _plan_product(self, a: Tensor, flip_a: bool, b: Tensor, flip_b: bool, t: Tensor, scale: float) -> Runner:
        def matrices(a: Tensor, b: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            left, right = a.flatten(0, 1), b.flatten(0, 1)
            return left.mT if flip_a else left, right.mT if flip_b else right, t.view(-1, *t.shape[2:])

        def cublas(a: Tensor, b: Tensor, t: Tensor) -> None:
            left, right, out = matrices(a, b, t)
            out.baddbmm_(left, right, beta=0, alpha=scale)

        left, right, out = matrices(a, b, t)
        launch: Launch
        if left.dtype == torch.float32:
            # For fp32, cuBLAS would follow the process's TF32 setting and not the call's precision.
            config = tunables.MULTIPLY.config(tunables.multiply_key(self.spec, left, right), self.facts)
            launch = self._portable.multiply(self.spec, self.facts, config, left, right, out, scale)
        elif self.backend == "hopper" and suits_own_product(left, right, out):
            panels = tunables.MULTIPLY_HOPPER.config(tunables.panel_key(self.spec, left, right), self.facts)
            launch = self._launches.multiply(self.spec, self.facts, panels, left, right, out, scale)
        else:
            return cublas
        # A launch reads only its tensors' addresses, so where the matrices are views, no call has to make them.
        are_views = (left.data_ptr(), right.data_ptr()) == (a.data_ptr(), b.data_ptr())
        return launch if are_views else lambda *planes: launch(*matrices(*planes))

    def finish(
        self, x: Tensor, t: Tensor, gates: Tensor | None, packed: Packed, y: Tensor, scale: float, keep_t: bool = True
    ) -> None:
        """Normalize `t`, which `contract` scaled by `scale`, then gate and project it into `y`. `y` may be `x`.

        Without `keep_t`, it must directly follow the `contract` that filled all of `t`, and leaves `t` undefined.
        """
        key = (self, scale, keep_t, x.shape, layout(x), layout(y), t.shape)
        launch = _launches.get(key)
        if launch is None:
            config = tunables.FINISH[self.backend].config(tunables.stage_key(self.spec, x, y), self.facts)
            launch = self._launches.finish(self.spec, self.facts, config, x, t, y, scale, keep_t)
            _launches.keep(key, launch)
        launch(x, t, gates, *packed, y)
