"""ONNX gets the definition."""

import pytest
import torch

import trinorm


@pytest.mark.filterwarnings("ignore")
def test_our_modules_export(device):
    reference = pytest.importorskip("onnx.reference")
    pytest.importorskip("onnxscript")
    model = torch.nn.Sequential(trinorm.nn.LayerNorm(8), trinorm.nn.TriangleMultiplication(8, 4)).to(device).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    x = torch.randn(1, 3, 3, 8, device=device)
    evaluator = reference.ReferenceEvaluator(torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto)
    [y] = evaluator.run(None, {evaluator.input_names[0]: x.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x).cpu(), rtol=1e-3, atol=1e-4)
