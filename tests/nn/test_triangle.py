"""`trinorm.nn.TriangleMultiplication`."""

import runpy
from pathlib import Path

import pytest
import torch
from support.triangles import assert_right

import trinorm
from trinorm.nn import TriangleMultiplication
from trinorm.runtime.plan.launch import recording


def test_state_dict_keys_and_shapes():
    state = TriangleMultiplication(6, 4, gate="before", dtype=torch.bfloat16).state_dict()
    expected = {f"{name}.weight": (4, 6) for name in ("left", "right", "left_gate", "right_gate", "out_gate")}
    expected |= {"out.weight": (6, 4), "norm_in.weight": (6,), "norm_in.bias": (6,)}
    expected |= {"norm_out.weight": (4,), "norm_out.bias": (4,)}
    assert {name: tensor.shape for name, tensor in state.items()} == expected
    assert {tensor.dtype for tensor in state.values()} == {torch.bfloat16}


@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_alphafold_initialization(start):
    module = TriangleMultiplication(256, bias=True, device=start)
    if start == "meta":
        module.to_empty(device="cpu").reset_parameters()
    for layer in (module.left, module.right):
        assert layer.weight.std().item() == pytest.approx(256**-0.5, rel=0.02)
        assert layer.weight.abs().max() < 2.28 * 256**-0.5
    ones = {"norm_in.weight", "norm_out.weight", "left_gate.bias", "right_gate.bias", "out_gate.bias"}
    for name, tensor in module.state_dict().items():
        if name not in ("left.weight", "right.weight"):
            assert (tensor == (name in ones)).all(), name


def test_it_runs_the_kernels_with_its_options(device):
    options = {"direction": "incoming", "gate": "before", "eps": 1e-2}
    module = TriangleMultiplication(12, 8, bias=True, device=device, **options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    x, mask = torch.randn(3, 3, 12, device=device), torch.rand(3, 3, device=device) > 0.3
    with recording() as records:
        y = module(x, mask)
    assert records
    named = {name.replace(".", "_"): tensor for name, tensor in module.state_dict().items()}
    assert_right(y.detach(), x, trinorm.TriangleWeights(**named), mask, **options)


def test_it_trains_when_compiled_and_its_input_needs_no_gradient(device):
    module = TriangleMultiplication(8, device=device)
    x = torch.randn(2, 2, 8, device=device)
    y = torch.compile(module, fullgraph=True, backend="aot_eager")(x)
    assert not y.any()
    y.backward(torch.randn_like(y))
    # While the output projection is zero, nothing else has a gradient.
    assert [name for name, parameter in module.named_parameters() if parameter.grad.any()] == ["out.weight"]


@pytest.mark.parametrize("bad", [{"dim": 0}, {"hidden_dim": -1}, {"direction": "out"}, {"memory": "high"}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} is"):
        TriangleMultiplication(**{"dim": 4} | bad)


def test_the_training_example_runs(monkeypatch, capsys):
    monkeypatch.setenv("TRINORM_BACKEND", "torch")
    monkeypatch.setattr("sys.argv", ["train_triangle.py", "--steps=6", "--length=8", "--dim=16"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_triangle.py"), run_name="__main__")
    assert "largest gap" in capsys.readouterr().out
