"""What only a card can show: the Hopper kernels, large offsets and memory."""

import pytest
import torch
from support.accuracy import relative_error
from support.transitions import assert_right, definition, draw, ours, step

from trinorm.bench.limits import tf32

pytestmark = pytest.mark.gpu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORWARD = ["transition_hopper_kernel"]
BOTH = [*FORWARD, "transition_input_gradient_kernel", "transition_weight_gradients_kernel"]
BACKENDS = ["triton", pytest.param("hopper", marks=pytest.mark.hopper)]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("rows", "widths", "dtype", "extras", "options", "kernels"),
    [
        (60_001, (128, 512, 128), FP32, False, {"autocast": BF16}, BOTH),
        (60_001, (128, 512, 128), FP32, True, {"autocast": BF16, "add_input": True}, BOTH),
        (30_000, (128, 200, 128), FP16, True, {"activation": "relu"}, BOTH),
        (30_000, (64, 128, 64), BF16, True, {"add_input": True}, BOTH),
        (70, (64, 33, 64), BF16, False, {}, BOTH),
        (30_000, (256, 1024, 256), FP32, True, {"autocast": BF16, "add_input": True}, FORWARD),
        (1, (64, 256, 256), BF16, False, {}, FORWARD),
        (30_000, (128, 512, 128), FP32, True, {"add_input": True, "arithmetic": FP16}, FORWARD),
        (30_000, (128, 256, 64), FP32, False, {"activation": "relu", "arithmetic": FP16}, FORWARD),
    ],
)
def test_hopper_kernels(device, rows, widths, dtype, extras, options, kernels):
    """TF32 has fp16's digits, and is judged as that."""
    tensors = draw((rows,), widths, device, dtype, gated="activation" not in options, biases=extras)
    mask = torch.randint(3, (rows,), device=device) if extras else None
    dy = torch.randn(rows, widths[2], device=device) if kernels is BOTH else None
    with tf32("arithmetic" in options):
        results = assert_right(tensors, dy, mask=mask, kernels=kernels, **options)
        options = {name: value for name, value in options.items() if name != "arithmetic"}
        for _ in range(3):
            torch.testing.assert_close(step(ours, tensors, dy, mask=mask, **options), results, rtol=0, atol=0)
    if "add_input" in options:
        assert torch.equal(results["y"][mask == 0], tensors["x"][mask == 0])


@pytest.mark.hopper
def test_frozen_weights_and_rows_with_gaps(device):
    tensors = draw((5000,), (128, 512, 128), device, BF16, biases=False)
    tensors["x"], dy = torch.randn(5000, 2, 128, device=device, dtype=BF16).unbind(1)
    assert_right(tensors, dy, trained=("x",), kernels=BOTH[:2])
    assert_right(tensors, dy, kernels=BOTH)


@pytest.mark.hopper
def test_a_residual_far_larger_than_its_update(device):
    tensors = draw((5000,), (128, 512, 128), device, biases=False)
    tensors["x"] *= 500
    y = assert_right(tensors, autocast=BF16, add_input=True, kernels=FORWARD)["y"]
    eager = step(definition, tensors, autocast=BF16, add_input=True)["y"]
    exact = definition(**{name: tensor.double() for name, tensor in tensors.items()}, add_input=True)
    assert relative_error(y, exact) < 1.1 * relative_error(eager, exact)


@pytest.mark.parametrize("backend", BACKENDS)
def test_more_than_two_to_the_31_elements(device, backend, monkeypatch):
    """Of x, and so four times as many in the hidden layer."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB")
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    last = draw((1000,), (128, 512, 128), device, BF16, biases=False)
    x = torch.randn(2**24 + 1000, 128, device=device, dtype=BF16)
    dy = torch.zeros_like(x)
    x[-1000:], dy[-1000:] = last["x"], torch.randn_like(last["x"])
    results = step(ours, last | {"x": x}, dy)
    for name, exact in step(definition, {name: t.double() for name, t in last.items()}, dy[-1000:]).items():
        assert relative_error(results[name][-len(exact) :], exact) < 1e-2, name


@pytest.mark.parametrize("backend", BACKENDS)
def test_peak_memory(device, backend, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    tensors = draw((1,), (128, 512, 128), device, biases=False) | {"x": torch.randn(2**20, 128, device=device)}
    for dy, limit in ((None, 0.51), (torch.randn_like(tensors["x"], dtype=BF16), 2.6)):
        step(ours, tensors, dy, autocast=BF16)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(ours, tensors, dy, autocast=BF16)
        assert torch.cuda.max_memory_allocated() - before < limit * tensors["x"].nbytes
