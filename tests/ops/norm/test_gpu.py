"""What only a card can show: large tensors, streams, graphs, memory, and the same bits in every run."""

import pytest
import torch
from support.accuracy import relative_error
from support.norms import by_formula, check, draw

import trinorm
from trinorm.runtime.plan.cache import forget_plans
from trinorm.runtime.plan.launch import recording

pytestmark = pytest.mark.gpu
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


def needs_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@pytest.mark.parametrize("function", ["layer_norm", "add_rms_norm"])
@pytest.mark.parametrize(
    "shape",
    [(70001, 128), (9001, 768), (1201, 5120), (1203, 4099), (601, 12288), (301, 16384), (301, 32768), (3, 2**21 + 5)],
    ids=str,
)
def test_many_rows(function, shape):
    residual, bias = (draw(*shape, **BF16), None) if "add" in function else (None, draw(shape[1], **BF16))
    check(function, draw(*shape, **BF16), residual, draw(shape[1], **BF16), bias)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("bdn->bnd", (70000, 24, 2)),
        ("bnd->dbn", (2, 20000, 128)),
        ("dbn->bnd", (384, 2, 8001)),
        ("nd->dn", (4000, 2048)),
    ],
)
def test_many_rows_change_layout(layout, shape):
    width = shape[layout.index("d")]
    check("layer_norm_transpose", draw(*shape, **BF16), None, draw(width, **BF16), draw(width, **BF16), layout=layout)


@pytest.mark.parametrize(
    ("rows", "width", "layout"),
    [(2**23 + 16, 256, "nd->nd"), (2**23 + 2**16, 256, "nd->dn"), (2**15 + 16, 2**16, "nd->nd")],
)
def test_more_than_two_to_the_31_elements(rows, width, layout):
    needs_memory(18)
    x, weight = torch.randn(rows, width, **BF16).requires_grad_(), draw(width, device="cuda")
    y = trinorm.layer_norm_transpose(x, weight, layout=layout)
    as_rows = torch.t if layout == "nd->dn" else torch.Tensor.detach
    upstream = torch.zeros_like(y)
    as_rows(upstream)[-16:] = torch.randn(16, width, **BF16)
    actual = torch.autograd.grad(y, (x, weight), upstream)
    last = x[-16:].detach().double().requires_grad_()
    exact = by_formula(last, 1, weight.double(), None, 1e-5, True)
    dx, dw = torch.autograd.grad(exact, (last, weight), as_rows(upstream)[-16:].double())
    assert relative_error(as_rows(y)[-16:], exact) < 2**-8
    assert relative_error(actual[0][-16:], dx) < 2**-8
    assert relative_error(actual[1], dw.double()) < 1e-5


def test_one_row_just_short_of_two_to_the_31_elements():
    needs_memory(10)
    x = torch.full((2**31 - 16,), 3.0, **BF16)
    x[1::2] = -1
    y = trinorm.layer_norm(x, x.shape)
    assert y[:2].tolist() == y[-2:].tolist() == [1, -1]


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**25 + 2**20)])
def test_a_small_view_with_a_huge_stride(strides):
    needs_memory(6)
    x = torch.empty_strided((3, 64), strides, **BF16).copy_(torch.randn(3, 64)).requires_grad_()
    check("layer_norm", x, None, draw(64, **BF16))


def training_step(x, residual, weight, bias):
    y, total = trinorm.add_layer_norm(x, residual, x.shape[-1], weight, bias)
    return y.detach(), *torch.autograd.grad((y, total), (x, weight, bias), (residual.detach(), x.detach()))


def operands(rows, width, device="cuda"):
    shapes = ((rows, width), (rows, width), (width,), (width,))
    return [draw(*shape, device=device, dtype=torch.bfloat16 if len(shape) == 2 else torch.float32) for shape in shapes]


@pytest.mark.parametrize("shape", [(9001, 768), (5, 2**17)], ids=str)
def test_a_graph_on_a_side_stream_gives_eagers_bits(shape):
    tensors, graph = operands(*shape), torch.cuda.CUDAGraph()
    training_step(*tensors)
    with torch.cuda.graph(graph):
        captured = training_step(*tensors)
    for _ in range(3):
        tensors[0].detach().normal_()
        graph.replay()
        assert all(map(torch.equal, captured, training_step(*tensors)))


@pytest.mark.parametrize(("function", "width"), [("layer_norm", 65536), ("rms_norm", 40008)])
def test_wide_rows_that_are_read_once(function, width, monkeypatch):
    monkeypatch.setenv("TRINORM_IGNORE_CACHE", "1")
    bias = draw(width, **BF16) if function == "layer_norm" else None
    names = check(function, draw(301, width, **BF16), None, draw(width, **BF16), bias)
    assert names == {"norm_forward", "norm_streamed_backward", "add_shares_kernel"}


def test_a_team_that_never_waits_gives_the_same_bits(monkeypatch):
    monkeypatch.setenv("TRINORM_IGNORE_CACHE", "1")
    x, weight, upstream = draw(301, 65536, **BF16), draw(65536, **BF16), draw(301, 65536, **BF16, grad=False)
    results = []
    for patience in (2000, 0):
        monkeypatch.setattr("trinorm.ops.norm.triton.streamed_backward._PATIENCE", patience)
        forget_plans()
        with recording() as records:
            results.append(torch.autograd.grad(trinorm.layer_norm(x, 65536, weight), (x, weight), upstream))
        assert records[1][0].settings["TEAM"] and records[1][0].settings["PATIENCE"] == patience
    assert all(map(torch.equal, *results))


def test_tensors_on_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1", "cuda:1"):
        check("add_layer_norm", *operands(300, 768, device))
    assert torch.cuda.current_device() == 0


def test_a_call_allocates_little_beyond_its_results():
    tensors = operands(16384, 4096)
    training_step(*tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    training_step(*tensors)
    # The output, the sum and the input's gradient.
    assert torch.cuda.max_memory_allocated() - before < 3.2 * tensors[0].nbytes
