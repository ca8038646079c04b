"""The norms among autograd's other features, under tracers, and compiled."""

import pytest
import torch
import torch.nn.functional as F
from support.norms import CENTERS, by_formula, check, draw
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import trinorm
from trinorm.ops.norm import reference
from trinorm.ops.norm.options import Options
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.plan.record import Shape


def fused(x, residual, weight, bias):
    return trinorm.add_layer_norm(x, residual, x.shape[-1:], weight, bias)


def plain(x, residual, weight, bias):
    return by_formula(x + residual, 1, weight, bias, 1e-5, True), x + residual


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def tensors(device):
    return [draw(*shape, device=device) for shape in ((5, 16), (5, 16), (16,), (16,))]


@pytest.mark.parametrize(
    "upstream",
    [
        lambda y: y.new_ones(()).expand(y.shape),
        lambda y: torch.randn_like(y[:, :1]).expand(y.shape),
        lambda y: torch.randn_like(y.t().contiguous()).t(),
    ],
    ids=["sum", "row sums", "transposed"],
)
def test_upstream_gradients_with_odd_strides(upstream, tensors):
    check("add_layer_norm", *tensors, upstream=upstream)


def test_a_shared_upstream_gradient_is_not_overwritten(tensors):
    upstream = torch.randn_like(tensors[0])
    before = upstream.clone()
    torch.autograd.backward(fused(*tensors), (upstream, upstream))
    assert torch.equal(upstream, before)
    assert tensors[0].grad.data_ptr() != tensors[1].grad.data_ptr()


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=["output", "sum", "both"])
def test_either_result_may_reach_the_loss(used, tensors):
    def gradients(function):
        results = function(*tensors)
        return torch.autograd.grad(sum(results[index].sin().sum() for index in used), tensors, allow_unused=True)

    with recording() as records:
        close(gradients(fused), gradients(plain))
    assert [launch.name for launch, _ in records].count("norm_backward") == (0 in used)


@pytest.mark.parametrize(("needed", "written"), [(0, "DX"), (1, "DX"), (2, "DW_PARTS"), (3, "DB_PARTS")])
def test_only_needed_gradients_are_computed(needed, written, tensors):
    tensors = [tensor.detach().requires_grad_(index == needed) for index, tensor in enumerate(tensors)]
    with recording() as records:
        check("add_layer_norm", *tensors)
    [(launch, pointers)] = [record for record in records if record[0].name == "norm_backward"]
    given = {name for name, pointer in zip(launch.kernel.arg_names, pointers, strict=False) if pointer is not None}
    assert given & {"DX", "DR", "DW_PARTS", "DB_PARTS"} == {written}
    assert fused(*tensors)[1].requires_grad == (written == "DX")


def test_each_gradient_has_its_tensors_dtype(device):
    x, residual = draw(5, 16, device=device, dtype=torch.bfloat16), draw(5, 16, device=device)
    check("add_layer_norm", x, residual, draw(16, device=device), draw(16, device=device, dtype=torch.float16))


def test_second_derivatives(tensors):
    def second(function):
        y, total = function(*tensors)
        first = torch.autograd.grad((y.sin() * total).sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(gradient.cos().sum() for gradient in first), tensors)

    torch.testing.assert_close(second(fused), second(plain), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("center", CENTERS.values())
@pytest.mark.parametrize("axes", [(2, 1, 1), (1, 0, 2), (1, 2, 1)], ids=str)
def test_the_reference_gradients_are_the_references_derivatives(center, axes):
    options = Options(*axes, center, 1e-3, 1.0, torch.float64, None)
    x = draw(2, 3, 4, device="cpu", dtype=torch.float64)
    weight = draw(*options.normalized_shape(x.shape), device="cpu", dtype=torch.float64)
    inputs = {"input": x, "residual": None, "weight": weight, "bias": None}
    y = reference.norm(inputs, options)["y"]
    upstream = torch.randn_like(y)
    wanted = {name: None if tensor is None else Shape(tensor.shape, tensor.dtype) for name, tensor in inputs.items()}
    ours = reference.gradients(inputs | {"grad_y": upstream, "grad_sum": None}, options, wanted)
    torch.testing.assert_close((ours["input"], ours["weight"]), torch.autograd.grad(y, (x, weight), upstream))


def test_overwriting_a_saved_tensor_is_noticed(tensors):
    x = tensors[0] * 2
    y = trinorm.rms_norm(x, 16)
    with torch.no_grad():
        trinorm.add_rms_norm(x, tensors[1], 16, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms(tensors):
    x, *rest = tensors

    def results(function):
        def output(x):
            return function(x, *rest)[0]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(output(forward_ad.make_dual(x, rest[0]))).tangent
        return (
            tangent,
            torch.vmap(output)(torch.stack([x, -x])),
            torch.func.jacrev(output)(x),
            torch.autograd.functional.jacobian(output, x, vectorize=True),
        )

    close(results(fused), results(plain))


@pytest.fixture
def compiler(device):
    """Inductor on a GPU. On a CPU its C++ builds would take most of the suite's time."""
    torch._dynamo.reset()
    return CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")


def test_one_compiled_graph_serves_every_length(compiler, device):
    def model(x, residual, weight, bias, eps):
        with torch.autocast(device.type, torch.bfloat16):
            y, total = trinorm.add_rms_norm(x, residual, [16], weight, eps, residual_dtype=torch.float32)
            z = trinorm.layer_norm(y, y.shape[-1], weight, bias, eps)
            return trinorm.layer_norm_transpose(z, weight, None, eps, layout="bnd->dbn"), trinorm.rms_norm(total, 16)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    compilations = []
    for length in (3, 7):
        leaves = [draw(2, length, 16, device=device, dtype=torch.bfloat16) for _ in range(2)]
        leaves += [draw(16, device=device) for _ in range(2)]
        expected = model(*leaves, 1e-3)
        upstream = [torch.randn_like(result) for result in expected]
        with recording() as records:
            actual = compiled(*leaves, 1e-3)
            gradients = torch.autograd.grad(actual, leaves, upstream)
        assert {"norm_forward", "norm_backward"} <= {launch.name for launch, _ in records}
        torch.testing.assert_close(actual, expected, check_stride=True)
        torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves, upstream))
        compilations.append(compiler.frame_count)
    assert compilations[0] == compilations[1]


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_compiled_in_place(backend, compiler, monkeypatch, device):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    x, residual = (draw(5, 16, device=device, grad=False) for _ in range(2))
    expected = F.rms_norm(x + residual, (16,)), x + residual
    results = torch.compile(trinorm.add_rms_norm, fullgraph=True, backend=compiler)(x, residual, 16, inplace=True)
    close(results, expected)
    close((x, residual), expected)
