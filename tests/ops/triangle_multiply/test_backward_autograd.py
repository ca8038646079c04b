"""The fused backward inside autograd, the compiler and activation checkpointing."""

import dataclasses
from functools import partial

import pytest
import torch
from support.faults import run_out_of_memory
from support.triangle_gradients import (
    assert_same,
    draw,
    exact_gradients,
    fused_gradients,
    gradients,
    has_backward,
    stages_in,
    trainable,
)
from support.triangles import cast, definition

import trinorm
from trinorm.ops.triangle_multiply.options import Options
from trinorm.runtime.plan.launch import recording


@pytest.fixture
def inputs(device):
    torch.compiler.reset()
    return draw(2, 8, 8, device, bias=False)


def test_upstream_gradients_of_any_strides_are_read_and_never_written(inputs):
    x, weights, mask, dy = inputs
    x, weights, leaves = trainable(x, weights)
    y = trinorm.triangle_multiply(x, weights, mask, add_input=True)
    # The first is what `y.sum().backward()` passes. Each pass needs what the one before has left of the graph.
    for upstream in (dy.new_ones(()).expand_as(y), dy.transpose(1, 2), dy):
        before = upstream.clone()
        ours = dict(
            zip(leaves, torch.autograd.grad(y, list(leaves.values()), upstream, retain_graph=True), strict=True)
        )
        assert_same(ours, exact_gradients(x, weights, mask, upstream, add_input=True), 1e-5)
        assert torch.equal(upstream, before)
    assert len({gradient.untyped_storage().data_ptr() for gradient in ours.values()}) == len(ours)


def test_low_memory_keeps_only_the_inputs_and_gives_the_same_bits(inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        low = fused_gradients(*inputs, memory="low")
    given = [inputs[0], inputs[2], *vars(inputs[1]).values()]
    assert {tensor.data_ptr() for tensor in saved} == {tensor.data_ptr() for tensor in given if tensor is not None}
    assert_same(low, fused_gradients(*inputs))


def test_frozen_weights_skip_their_products(inputs):
    x, weights, mask, dy = inputs
    with recording() as records:
        trinorm.triangle_multiply(x.requires_grad_(), weights, mask).backward(dy)
    assert has_backward(stages_in(records))
    assert "add_shares" not in stages_in(records)
    assert_same({"x": x.grad}, {"x": exact_gradients(*inputs)["x"]}, 1e-5)


def test_one_trained_weight_in_two_places_and_a_result_changed_in_place(inputs):
    x, weights, mask, dy = inputs
    tied = weights.left_weight.requires_grad_()
    weights = dataclasses.replace(weights, right_weight=tied)
    trinorm.triangle_multiply(x[0], weights, mask[0]).mul_(2).backward(dy[0])
    exact = exact_gradients(x, weights, mask, 2 * dy)
    assert_same({"tied": tied.grad}, {"tied": exact["left_weight"] + exact["right_weight"]}, 1e-5)


def test_a_weight_changed_before_the_backward_is_refused(inputs):
    x, weights, mask, dy = inputs
    y = trinorm.triangle_multiply(x.requires_grad_(), weights, mask)
    weights.out_weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)


@pytest.mark.parametrize("memory", [None, "low"])
def test_mask_gradient(inputs, memory):
    x, weights, mask, dy = inputs
    mask.requires_grad_()
    (ours,) = torch.autograd.grad(trinorm.triangle_multiply(x, weights, mask, memory=memory), mask, dy)
    torch.testing.assert_close(ours, torch.autograd.grad(definition(x, weights, mask), mask, dy)[0])


def test_second_derivatives_and_batched_gradients(inputs):
    x, weights, mask, dy = inputs
    x, weights, leaves = trainable(x, weights)
    weights = dataclasses.replace(weights, right_weight=weights.left_weight)
    del leaves["right_weight"]

    def derivatives(y):
        (rows,) = torch.autograd.grad(y, x, torch.stack([dy, dy.flip(1)]), retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.square().sum(), list(leaves.values()), create_graph=True)
        second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), list(leaves.values()))
        return dict(zip(leaves, second, strict=True)) | {"rows": rows}

    expected = derivatives(definition(x, weights, mask))
    assert_same(derivatives(trinorm.triangle_multiply(x, weights, mask)), expected, 1e-4)


def test_one_compiled_graph_trains_at_every_length_under_autocast(device):
    def update(x, weights, mask, eps):
        with torch.autocast(device.type, torch.bfloat16):
            return trinorm.triangle_multiply(x, weights, mask, direction="incoming", eps=eps)

    torch.compiler.reset()
    compiled = torch.compile(update, fullgraph=True, dynamic=True, backend="aot_eager")
    fused_gradients(*draw(2, 16, 8, device, batch=(), bias=False), compiled, eps=1e-3)
    inputs = draw(3, 16, 8, device, batch=(), bias=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(fused_gradients(*inputs, compiled, eps=1e-3), fused_gradients(*inputs, update, eps=1e-3))


def test_compiled_low_memory(inputs):
    compiled = torch.compile(trinorm.triangle_multiply, fullgraph=True, backend="aot_eager")
    assert_same(fused_gradients(*inputs, compiled, memory="low"), exact_gradients(*inputs), 1e-5)


def test_kernels_can_take_over_from_an_operators_forward_that_had_none(device, monkeypatch):
    x, weights, mask, dy = draw(5, 16, 16, device, dtype=torch.float16)
    options = Options(False, False, 1e-5, False, "float16", x.dtype, False)

    def without_kernels(x, weights, mask):
        with monkeypatch.context() as scope:
            scope.setenv("TRINORM_BACKEND", "torch")
            return torch.ops.trinorm.triangle_multiply_forward(x, mask, *vars(weights).values(), None, *options, True)[
                0
            ]

    assert_same(fused_gradients(x, weights, mask, dy, without_kernels), exact_gradients(x, weights, mask, dy), 5e-3)


@pytest.mark.parametrize("memory", [None, "low"])
@pytest.mark.parametrize("wrap", [lambda function: function, partial(torch.compile, backend="aot_eager")])
def test_float64_is_the_definition(inputs, wrap, memory):
    x, weights, mask, dy = inputs
    ours = gradients(wrap(trinorm.triangle_multiply), x.double(), cast(weights, torch.float64), mask, dy, memory=memory)
    assert_same(ours, exact_gradients(*inputs), 1e-12)


def test_running_out_of_memory_names_the_remedy(inputs, monkeypatch):
    x, weights, mask, dy = inputs
    y = trinorm.triangle_multiply(x.requires_grad_(), weights, mask)
    run_out_of_memory(monkeypatch, at=1)
    with pytest.raises(torch.OutOfMemoryError, match='memory="low"'):
        y.backward(dy)
