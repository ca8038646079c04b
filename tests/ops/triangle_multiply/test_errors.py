"""Bad input is refused by name, before any launch."""

import dataclasses

import pytest
import torch
from support.triangles import make_case

import trinorm
from trinorm.runtime.plan.launch import recording


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": torch.zeros(4, 8)}, ValueError, r"x has shape \(4, 8\)"),
        ({"x": torch.zeros(2, 4, 5, 8)}, ValueError, r"expected \(\.\.\., N, N, C\)"),
        ({"x": torch.zeros(2, 4, 4, 8, dtype=torch.int32)}, TypeError, "x has dtype torch.int32"),
        ({"weights": {}}, TypeError, "weights is a dict"),
        ({"mask": torch.ones(2, 4)}, ValueError, r"mask has shape \(2, 4\), expected \(\.\.\., 4, 4\)"),
        ({"mask": torch.ones(3, 4, 4)}, ValueError, r"mask has shape \(3, 4, 4\)"),
        ({"mask": torch.ones(1, 2, 4, 4)}, ValueError, "mask has shape"),
        ({"mask": torch.ones(4, 4, dtype=torch.complex64)}, TypeError, "mask has dtype"),
        ({"mask": torch.ones(4, 4, device="meta")}, ValueError, "mask is on meta"),
        ({"mask": 1}, TypeError, "mask is a"),
        ({"update_scale": torch.ones(4, 4)}, ValueError, r"update_scale has shape \(4, 4\), expected one that broadc"),
        ({"update_scale": 0.5}, TypeError, "update_scale is a float"),
        ({"direction": "out"}, ValueError, "direction is 'out', expected one of 'outgoing', 'incoming'"),
        ({"gate": "before"}, ValueError, r"out_gate_weight has shape \(8, 8\), expected \(6, 8\)"),
        ({"gate": None}, ValueError, "gate is None"),
        ({"precision": "fp8"}, ValueError, "precision is 'fp8'"),
        ({"memory": "high"}, ValueError, "memory is 'high'"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
        ({"eps": float("nan")}, ValueError, "eps is nan"),
        ({"eps": None}, TypeError, "eps is a"),
    ],
)
def test_bad_argument(change, error, message):
    x, weights, mask = make_case("cpu", 4, 8, 6, leading=(2,))
    with recording() as records, pytest.raises(error, match=message):
        trinorm.triangle_multiply(**{"x": x, "weights": weights, "mask": mask, **change})
    assert not records


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(trinorm.TriangleWeights)])
def test_bad_weight(name):
    x, weights, _ = make_case("cpu", 4, 8, 6)
    good = getattr(weights, name)
    faults = [(good[..., 1:], "shape"), (good.long(), "dtype"), (good.to("meta"), "is on meta"), (1.0, "is a float")]
    for bad, cause in faults + [(None, "None")] * name.endswith("weight"):
        with recording() as records, pytest.raises((TypeError, ValueError), match=f"^{name} .*{cause}"):
            trinorm.triangle_multiply(x, dataclasses.replace(weights, **{name: bad}))
        assert not records


def test_forced_back_end_says_why_it_cannot_serve(device, monkeypatch):
    x, weights, _ = make_case(device, 2, 8, 8, dtype=torch.float64)
    monkeypatch.setenv("TRINORM_BACKEND", "triton")
    with pytest.raises(RuntimeError, match=r"TRINORM_BACKEND=triton cannot serve.*float64"):
        trinorm.triangle_multiply(x, weights)
    monkeypatch.setenv("TRINORM_BACKEND", "cuda")
    with pytest.raises(ValueError, match="auto, hopper, triton, torch"):
        trinorm.triangle_multiply(x, weights)
