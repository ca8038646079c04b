import pytest
import torch

import trinorm
from trinorm.runtime.plan.launch import recording


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LayerNorm", {"eps": 0.1}),
        ("LayerNorm", {"bias": False}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"eps": 0.1, "elementwise_affine": False}),
    ],
)
def test_a_module_stands_in_for_torchs(name, options, device):
    original, ours = (getattr(home, name)((3, 8), device=device, **options) for home in (torch.nn, trinorm.nn))
    for parameter in original.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(original.state_dict())
    x = torch.randn(5, 3, 8, device=device, requires_grad=True)

    def results(module):
        y = module(x)
        return y, torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])

    with recording() as records:
        torch.testing.assert_close(results(ours), results(original))
    assert {"norm_forward", "norm_backward"} <= {launch.name for launch, _ in records}
    assert isinstance(ours, type(original))


def test_symbolic_tracing(device):
    model = torch.nn.Sequential(trinorm.nn.LayerNorm(8), trinorm.nn.RMSNorm(8)).to(device)
    x = torch.randn(3, 8, device=device)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))
