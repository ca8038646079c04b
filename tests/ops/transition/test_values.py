"""The transition against its definition. What all operations share is in the contract test."""

import pytest
import torch
from support.accuracy import relative_error
from support.transitions import assert_right, definition, draw, ours, step

from trinorm.blocks.rows import weight_gradient
from trinorm.ops.transition.triton import wide
from trinorm.runtime.plan.launch import recording

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NARROW, WIDE = (16, 40, 16), (260, 40, 260)


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "triton")


def test_a_worked_example(device):
    # z is ±1, so the gate's units are 2 and -2, and both of up's are 3.
    given = {
        "x": [40003.0, 40001.0],
        "norm_weight": [1.0, 1.0],
        "gate_weight": [[2.0, 0.0], [0.0, 2.0]],
        "up_weight": [[3.0, 0.0], [3.0, 0.0]],
        "down_weight": [[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]],
    }
    tensors = {name: torch.tensor(values, device=device) for name, values in given.items()}
    assert ours(**tensors, eps=0).tolist() == pytest.approx([5.284782, -0.715218, 4.569565], abs=1e-5)
    assert ours(**tensors, eps=0, activation="relu").tolist() == pytest.approx([6, 0, 6], abs=1e-5)


@pytest.mark.parametrize(
    ("leading", "widths", "dtype", "gated", "options", "kernel"),
    [
        ((2, 3, 25), (50, 130, 50), FP32, True, {"add_input": True}, "fused_kernel"),
        ((150,), (200, 70, 200), BF16, True, {"add_input": True}, "fused_kernel"),
        ((150,), (64, 70, 130), FP16, False, {}, "fused_kernel"),
        ((70,), (130, 70, 130), FP32, False, {"add_input": True, "activation": "relu"}, "linear_kernel"),
        ((70,), (40, 70, 300), BF16, True, {}, "linear_kernel"),
        ((70,), (300, 70, 40), FP32, True, {"autocast": BF16}, "linear_kernel"),
    ],
)
def test_results_and_gradients(device, leading, widths, dtype, gated, options, kernel):
    tensors, dy = draw(leading, widths, device, dtype, gated=gated), torch.randn(*leading, widths[2], device=device)
    assert_right(
        tensors, dy, mask=torch.rand(leading, device=device) > 0.2, kernels=[kernel, "gated_backward_kernel"], **options
    )


def test_a_width_between_powers_of_two_with_a_large_mean(device):
    tensors, dy = draw((70,), (192, 70, 192), device), torch.randn(70, 192, device=device)
    assert_right(tensors | {"x": tensors["x"] + 3}, dy, kernels=["gated_backward_kernel"])


@pytest.mark.parametrize(("widths", "gated"), [((3, 1, 70), False), ((24, 70, 1), True)])
def test_one_hidden_unit_or_output_channel(device, widths, gated):
    """Eager's error in a gradient of one element can be nearly zero by chance, so it is no yardstick here."""
    tensors, dy = draw((150,), widths, device, gated=gated), torch.randn(150, widths[2], device=device)
    options = {"mask": torch.rand(150, device=device) > 0.2, "activation": "relu", "eps": 0.0}
    exact = step(definition, {name: tensor.double() for name, tensor in tensors.items()}, dy, **options)
    for name, result in step(ours, tensors, dy, **options).items():
        assert relative_error(result, exact[name]) < 1e-5, name


def test_a_width_of_one_leaves_the_norms_bias(device):
    tensors = draw((5,), (1, 8, 3), device)
    results = step(ours, tensors, torch.randn(5, 3, device=device))
    torch.testing.assert_close(results["y"], definition(**tensors))
    assert not results["x"].any()


@pytest.mark.parametrize("absent", ["norm_bias", "gate_bias", "up_bias", "down_bias"])
def test_each_bias_is_optional(device, absent):
    tensors = draw((70,), NARROW, device)
    del tensors[absent]
    assert_right(tensors, torch.randn(70, 16, device=device))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), FP32), ((5,), torch.int64), ((3, 1), BF16), ((1, 3, 5), torch.uint8)]
)
def test_a_mask_is_a_multiplier_that_broadcasts(device, shape, dtype):
    mask = (1 + 2 * torch.rand(shape, device=device)).to(dtype)
    assert_right(draw((2, 3, 5), NARROW, device), torch.randn(2, 3, 5, 16, device=device), mask=mask)


def test_a_mask_may_have_a_gradient(device):
    tensors = draw((9,), NARROW, device) | {"mask": torch.rand(9, device=device)}
    dy = torch.randn(9, 16, device=device)
    torch.testing.assert_close(step(ours, tensors, dy), step(definition, tensors, dy))


@pytest.mark.parametrize("trained", [("x",), ("down_bias",), ("norm_weight", "up_weight")])
def test_frozen_tensors(device, trained):
    assert_right(draw((70,), NARROW, device), torch.randn(70, 16, device=device), trained=trained)


def test_blocks_of_rows_and_shares_of_a_block(device, monkeypatch):
    monkeypatch.setattr(wide, "_SMALL_SCRATCH", 1 << 20)
    monkeypatch.setattr(weight_gradient, "_ENOUGH_ROWS", 64)
    tensors, mask = draw((333,), WIDE, device), torch.rand(333, device=device)
    with recording() as records:
        assert_right(tensors, torch.randn(333, 260, device=device), mask=mask, add_input=True)
    assert [launch.name for launch, _ in records].count("rows_norm_backward_kernel") > 1


@pytest.mark.parametrize("widths", [NARROW, WIDE])
@pytest.mark.parametrize("view", [lambda x: x.transpose(0, 1), lambda x: x[:, 2]], ids=["transposed", "sliced"])
def test_in_place_on_a_view(device, widths, view):
    tensors = draw((4, 5), widths, device)
    whole = tensors.pop("x")
    expected, x = whole.clone(), view(whole)
    view(expected).copy_(ours(x, **tensors, add_input=True))
    assert ours(x, **tensors, add_input=True, inplace=True) is x
    assert torch.equal(whole, expected)


@pytest.mark.parametrize("widths", [NARROW, WIDE])
@pytest.mark.parametrize("activation", ["silu", "relu"])
def test_a_row_that_is_not_finite_spoils_only_itself(device, widths, activation):
    tensors = draw((6,), widths, device, gated=activation == "silu")
    tensors["x"][1, 3], tensors["x"][4, 0] = torch.nan, torch.inf
    results = step(ours, tensors, torch.randn(6, widths[2], device=device), activation=activation)
    for name in ("y", "x"):
        assert results[name].isnan().any(1).tolist() == [False, True, False, False, True, False]


def test_no_rows(device):
    results = step(ours, draw((2, 0), (16, 40, 5), device), torch.randn(2, 0, 5, device=device))
    assert results["y"].shape == (2, 0, 5)
    assert not any(result.any() for result in results.values())


def test_only_the_inputs_are_saved(device):
    tensors = {name: tensor.requires_grad_() for name, tensor in draw((9,), NARROW, device).items()}
    y = ours(**tensors)
    saved = [tensor.data_ptr() for tensor in y.grad_fn.saved_tensors if tensor is not None]
    assert sorted(saved) == sorted(tensor.data_ptr() for tensor in tensors.values())


def test_second_derivatives_in_float64(device, monkeypatch):
    monkeypatch.delenv("TRINORM_BACKEND")
    tensors = {name: tensor.requires_grad_() for name, tensor in draw((2,), (3, 2, 3), device, torch.float64).items()}
    assert torch.autograd.gradgradcheck(
        lambda *given: ours(**dict(zip(tensors, given, strict=True))), [*tensors.values()]
    )


@pytest.mark.parametrize(
    ("autocast", "options", "dtype", "error"),
    [
        (BF16, {}, BF16, 3e-3),
        (BF16, {"add_input": True}, FP32, 2e-3),
        (BF16, {"precision": "ieee", "add_input": True}, FP32, 2e-7),
        (None, {"precision": "float16"}, FP32, 3e-4),
        (None, {"precision": "bfloat16"}, FP32, 3e-3),
    ],
)
def test_dtypes_and_precision(device, autocast, options, dtype, error):
    tensors = draw((50,), NARROW, device)
    y = step(ours, tensors, autocast=autocast, **options)["y"]
    exact = definition(**{name: t.double() for name, t in tensors.items()}, add_input="add_input" in options)
    assert y.dtype == dtype
    assert error / 4 < (y - exact).norm() / exact.norm() < error * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": ()}, r"x has shape \(\), expected \(\.\.\., C\)"),
        ({"x": (3, 15)}, r"norm_weight has shape \(16,\), expected \(15,\)"),
        ({"mask": (3, 1)}, r"mask has shape \(3, 1\), expected one that broadcasts to \(3,\)"),
        ({"gate_weight": (41, 16)}, r"gate_weight has shape \(41, 16\), expected \(40, 16\)"),
        ({"gate_weight": None}, "gate_bias is given, expected None"),
        ({"down_weight": (40, 16)}, r"down_weight has shape \(40, 16\), expected \(40, 40\)"),
        ({"down_weight": (40,)}, r"down_weight has shape \(40,\), expected \(O, 40\)"),
        ({"down_weight": (8, 40), "add_input": True}, r"expected \(16, 40\) for add_input=True"),
        ({"down_weight": (8, 40), "inplace": True}, r"expected \(16, 40\) for inplace=True"),
        ({"activation": "gelu"}, "activation is 'gelu', expected one of 'silu', 'relu'"),
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"eps": -1.0}, "eps is -1.0"),
    ],
)
def test_bad_arguments(device, changes, message):
    changes = {name: torch.ones(new, device=device) if type(new) is tuple else new for name, new in changes.items()}
    with pytest.raises(ValueError, match=message):
        ours(**draw((3,), NARROW, device) | changes)
