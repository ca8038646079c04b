"""What only a card can show of the backward: the Hopper kernels, memory, large offsets, graphs and training."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.accuracy import relative_error
from support.triangle_gradients import (
    assert_gradients_are_accurate,
    assert_same,
    draw,
    exact_gradients,
    fused_gradients,
    gradients,
    trainable,
)
from support.triangles import cast, exact_entries

import trinorm
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.sharded import kernel_steps
from trinorm.ops.triangle_multiply.sharded.torch_steps import Step
from trinorm.runtime.arithmetic import dtype_name
from trinorm.runtime.device import device_facts
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.plan.record import Call, Plan, Shape

pytestmark = pytest.mark.gpu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("length", "width", "hidden", "dtype", "bias", "options"),
    [
        (203, 128, 128, BF16, False, {}),
        (9, 128, 128, BF16, False, {"eps": 0}),
        (130, 128, 128, FP16, True, {"direction": "incoming", "add_input": True}),
        (150, 128, 128, FP32, True, {"autocast": BF16, "add_input": True}),
        (150, 128, 128, FP32, False, {"autocast": BF16, "memory": "low"}),
        (100, 128, 128, BF16, False, {"gate": "before"}),
        (210, 64, 64, BF16, True, {"direction": "incoming"}),
        (140, 64, 128, FP32, True, {"autocast": FP16, "add_input": True}),
        (203, 256, 256, BF16, False, {"eps": 0}),
        (70, 256, 256, FP16, True, {"direction": "incoming", "add_input": True}),
    ],
)
def test_hopper_kernels(device, length, width, hidden, dtype, bias, options):
    inputs = draw(length, width, hidden, device, batch=(2,), dtype=dtype, bias=bias, gate=options.get("gate", "after"))
    with recording() as records:
        assert_gradients_are_accurate(*inputs, **options)
    names = {launch.name.replace("_streamed", "") for launch, _ in records}
    assert "project_backward_hopper_kernel" in names
    assert ("finish_backward_hopper_kernel" in names) == ("gate" not in options)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("width", "hidden", "dtype"), [(64, 64, BF16), (64, 128, FP16), (128, 128, BF16), (256, 256, BF16)]
)
def test_hopper_stages_agree_with_the_portable_ones_far_below_rounding(device, width, hidden, dtype):
    x, weights, mask, dy = draw(208, width, hidden, device, batch=(2,), dtype=dtype)
    t, da = torch.randn(2, hidden, *mask.shape, device=device, dtype=dtype)
    options = Options(False, False, 1e-5, False, dtype_name(dtype), dtype, False)
    given = {"x": x, "mask": mask, **vars(weights), "update_scale": None, "grad_y": dy, "t": t, "da": da, "db": da}
    sums = {name: Shape(weight.shape, FP32) for name, weight in vars(weights).items()}

    def step(backend, name, given, results):
        call = Call(name, f"{kernel_steps.__name__}:{name}", None, given, sums | results, Step(options, 1.0))
        made = Plan(call, backend, device_facts(device)).build()(list(given.values()))
        return {name: result for name, result in zip(call.results, made, strict=True) if result is not None}

    def run(backend):
        first = step(backend, "finish_backward", given, {"dt": Shape(t.shape, dtype), "dz": Shape(x.shape, dtype)})
        return first | step(backend, "project_backward", given | {"dz": dy.clone()}, {"x": Shape(x.shape, dtype)})

    hopper, portable = run("hopper"), run("triton")
    # For these, the Hopper kernels and the portable ones round different steps of a norm's backward.
    rounded = ("dt", "x", "norm_in_weight", "norm_in_bias", "norm_out_weight", "norm_out_bias")
    # At 256, the Hopper kernel holds the gate in fp16, which tips some later roundings.
    limit = 2e-3 if width == 256 else 4e-4
    for name, expected in portable.items():
        assert relative_error(hopper[name], expected.double()) < (4e-3 if name in rounded else limit), name


@pytest.mark.parametrize(
    ("width", "hidden", "dtype", "gate"),
    [(128, 128, BF16, "after"), (256, 256, BF16, "after"), (50, 40, FP32, "before"), (1024, 1024, FP16, "before")],
)
def test_portable_kernels(device, monkeypatch, width, hidden, dtype, gate):
    monkeypatch.setenv("TRINORM_BACKEND", "triton")
    assert_gradients_are_accurate(*draw(101, width, hidden, device, dtype=dtype, gate=gate), gate=gate)


def test_frozen_weights_no_mask_and_transposed_tensors(device):
    x, weights, _, dy = draw(150, 128, 128, device, dtype=BF16, bias=False)
    x, dy = x.transpose(1, 2), dy.transpose(1, 2)
    y = trinorm.triangle_multiply(x.requires_grad_(), weights, add_input=True)
    exact = exact_gradients(x, weights, None, dy, add_input=True)["x"]
    assert relative_error(torch.autograd.grad(y, x, dy)[0], exact) < 6e-3


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_sums_over_many_pairs_are_accurate_and_the_same_each_run(device, monkeypatch, backend):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    x, weights, mask, dy = draw(384, 128, 128, device, dtype=BF16, bias=False)
    # With the upstream gradient of `y.sum()`, a running sum in 16 bits would soon stop growing.
    inputs = x, weights, mask, dy.new_ones(()).expand_as(dy)
    assert_gradients_are_accurate(*inputs)
    first = fused_gradients(*inputs)
    for _ in range(5):
        assert_same(gradients(trinorm.triangle_multiply, *inputs), first)


@pytest.mark.parametrize(("activations", "upstream"), [(1, 16), (0.03, 1), (30, 1)])
def test_fp16_range_under_a_padded_mask(device, activations, upstream):
    """At the largest activations the sum over k passes 65,504, and with the scaled loss masked pairs' gradients do."""
    x, weights, mask, dy = draw(300, 128, 128, device, bias=False)
    mask[:, 200:], mask[:, :, 200:] = 0, 0
    scaled = {name: activations * getattr(weights, name) for name in ("left_weight", "right_weight")}
    inputs = x, dataclasses.replace(weights, **scaled), mask, upstream * dy
    assert_same(fused_gradients(*inputs, precision="float16"), exact_gradients(*inputs), 4e-3)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("memory", [None, "low"])
def test_peak_memory(device, monkeypatch, backend, memory):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    x, weights, mask, dy = draw(512, 128, 128, device, dtype=BF16, bias=False)
    fused_gradients(x, weights, mask, dy)  # cuBLAS takes its workspace
    x, weights, _ = trainable(x, weights)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    y = trinorm.triangle_multiply(x, weights, mask, memory=memory)
    assert (torch.cuda.memory_allocated() - start - y.nbytes) / x.nbytes < (0.05 if memory else 3.05)
    y.backward(dy)
    assert (torch.cuda.max_memory_allocated() - start) / x.nbytes < (8.2 if backend == "triton" else 7.2)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(("length", "direction"), [(2897, "outgoing"), (4097, "incoming")])
def test_more_than_two_billion_elements(device, monkeypatch, backend, length, direction):
    """The upstream gradient is zero outside a few entries, so the exact gradients need only their rows and columns."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 9 * 256 * length**2:
        pytest.skip("needs nine pair tensors")
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    weights = draw(1, 128, 128, device, dtype=BF16, bias=False)[1]
    x = torch.randn(length, length, 128, device=device, dtype=BF16)
    mask = torch.rand(length, length, device=device) > 0.2
    lines = torch.tensor([0, length // 2, length - 2, length - 1], device=device)
    sample = torch.randn(4, 4, 128, device=device, dtype=BF16)
    dy = torch.zeros_like(x).index_put_((lines[:, None], lines), sample)
    axis = int(direction == "incoming")

    def sampled(function, *inputs):
        result = gradients(function, *inputs, direction=direction)
        return result | {"x": result["x"].index_select(axis, lines)}

    with recording() as records:
        ours = sampled(trinorm.triangle_multiply, x, weights, mask, dy)
        assert any("backward" in launch.name for launch, _ in records)
    del dy, records
    exact = sampled(
        lambda *inputs, direction: exact_entries(*inputs, lines, lines, direction),
        *(x, cast(weights, torch.float64), mask, sample),
    )
    assert_same(ours, exact, 1.5e-2)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_more_than_65535_batches(device, monkeypatch, backend):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    inputs = draw(2, 64, 64, device, batch=(65_600,), dtype=BF16, bias=False)
    assert_gradients_are_accurate(*inputs)


def test_inductor_with_cuda_graphs(device):
    torch.compiler.reset()
    compiled = torch.compile(trinorm.triangle_multiply, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = draw(100, 128, 128, device, dtype=BF16, bias=False)
        assert_same(gradients(compiled, *inputs), fused_gradients(*inputs))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_training_follows_plain_pytorch(dtype):
    example = Path(__file__).parents[3] / "examples" / "train_triangle.py"
    subprocess.run([sys.executable, example, "--dtype", dtype], check=True)
