"""With TRINORM_BATCH_INVARIANT=1, a row's result depends on that row alone."""

import pytest
import torch
from support.norms import check, draw
from support.targets import TARGETS

import trinorm
from trinorm.ops.norm.api import NORM
from trinorm.ops.norm.options import Options
from trinorm.ops.norm.triton.configs import Config
from trinorm.runtime.plan.record import Plan


@pytest.fixture(autouse=True)
def invariant(isolated, monkeypatch):
    monkeypatch.setenv("TRINORM_BATCH_INVARIANT", "1")


def batches(x):
    """Some of its rows, and those rows in other places in memory."""
    count, width = x.shape
    for rows in (slice(1), slice(count - 1, None), slice(1, 4), slice(0, count // 3), slice(1, None, 2)):
        yield rows, x[rows]
    yield slice(None), x.t().contiguous().t()
    for padding in (3, 16 - width % 16):
        yield slice(None), torch.nn.functional.pad(x, (0, padding))[:, :width]


@pytest.mark.parametrize("width", [50, 128, 1001, 5120, 70000])
def test_every_batch_gets_one_arrangement_whatever_the_table(width, force_config):
    force_config(Config(1, 16, 1))
    options, arrangements = Options(1, 1, 1, True, 1e-5, 0.0, torch.bfloat16, None), set()
    for _, x in batches(torch.empty(9000, width, dtype=torch.bfloat16, device="meta")):
        for training in (False, True):
            call = NORM.forward_call(dict.fromkeys(NORM.inputs) | {"input": x}, options, training=training)
            [launch] = Plan(call, "triton", TARGETS["sm_90"]).launches
            col_stride, row_stride = launch.settings["x_layout"]
            assert (col_stride, launch.pointers[0].data_ptr() % 16) == (1, 0)
            assert row_stride == width or row_stride % 8 == width % 8 == 0
            arrangements.add(tuple(item for item in launch.settings.items() if item[0].isupper() or "warps" in item[0]))
    assert len(arrangements) == 1
    assert ("BLOCK", 16) not in arrangements.pop() or width == 50


def test_copied_rows_are_right(device):
    x, weight = draw(5, 53, device=device)[:, 3:], draw(50, device=device)
    check("add_layer_norm", x, draw(50, 5, device=device).t(), weight)
    check("layer_norm_transpose", draw(2, 50, 3, device=device), None, weight, layout="bdn->bnd")
    check("layer_norm_transpose", draw(50, 1, device=device), None, weight, layout="dn->nd")
    with torch.no_grad():
        residual = torch.randn(5, 53, device=device)[:, 3:]
        expected = trinorm.add_rms_norm(x, residual, 50, weight)
        trinorm.add_rms_norm(x, residual, 50, weight, inplace=True)
    assert torch.equal(x, expected[0]) and torch.equal(residual, expected[1])


def test_an_unknown_value_is_named(monkeypatch, device):
    monkeypatch.setenv("TRINORM_BATCH_INVARIANT", "yes")
    with pytest.raises(ValueError, match="TRINORM_BATCH_INVARIANT is 'yes', expected 0 or 1"):
        trinorm.rms_norm(torch.ones(2, 8, device=device), 8)


FORMS = {
    "rms_norm": lambda x, w: trinorm.rms_norm(x, len(w), w, out_dtype=torch.float32),
    "layer_norm": lambda x, w: trinorm.layer_norm(x, len(w), w, w, out_dtype=torch.float32),
    "add": lambda x, w: trinorm.add_layer_norm(x, x, len(w), w, residual_dtype=torch.float32)[0],
    "gated": lambda x, w: trinorm.rms_norm(x, len(w), w, gate=x, gate_first=True, out_dtype=torch.float32),
    "nd->dn": lambda x, w: trinorm.layer_norm_transpose(x, w, layout="nd->dn", out_dtype=torch.float32).t(),
    "dn->nd": lambda x, w: trinorm.layer_norm_transpose(x.t(), w, layout="dn->nd", out_dtype=torch.float32),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "shape", "dtype"),
    [
        ("rms_norm", (835, 5120), torch.float32),
        ("layer_norm", (4800, 1001), torch.bfloat16),
        ("layer_norm", (96000, 50), torch.bfloat16),
        ("layer_norm", (300, 70000), torch.bfloat16),
        ("add", (6000, 768), torch.float16),
        ("gated", (48000, 128), torch.bfloat16),
        ("nd->dn", (4800, 72), torch.bfloat16),
        ("dn->nd", (4800, 128), torch.bfloat16),
    ],
    ids=str,
)
def test_the_same_bits_in_any_batch(form, shape, dtype):
    x, weight = draw(*shape, device="cuda", dtype=dtype, grad=False), draw(shape[1], device="cuda")
    whole = FORMS[form](x, weight)
    with torch.no_grad():
        for rows, part in batches(x):
            assert torch.equal(FORMS[form](part, weight), whole[rows]), (rows, part.stride())
