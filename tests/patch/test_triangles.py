"""Triangle modules are recognised by what they compute, and fused only while nobody relies on their children."""

import pytest
import torch
from support.patching import Update, assert_same, ours, output_and_gradients, randomized, with_patched_copy
from torch import nn

import trinorm


@pytest.fixture
def x(device):
    return torch.randn(2, 5, 5, 16, device=device)


@pytest.mark.parametrize("hidden, incoming, gate_first", [(8, False, False), (16, True, False), (32, True, True)])
def test_an_unknown_model_is_switched(x, device, hidden, incoming, gate_first):
    update = randomized(Update(16, hidden, incoming=incoming, gate_first=gate_first)).to(device)
    patched, report = with_patched_copy(update)
    assert report.switched == {"": f"triangle_multiply, {'incoming' if incoming else 'outgoing'}"}
    mask = torch.rand(5, 5, device=device) > 0.3
    with torch.no_grad(), ours("triangle"):
        assert_same(patched(pair=x, mask=mask), update(x, mask))
    assert_same(output_and_gradients(patched, x, mask), output_and_gradients(update, x, mask))


def variant(**methods):
    return type("Variant", (Update,), methods)()


def with_child(name, child):
    update = Update()
    setattr(update, name, child)
    return update


class Rounded(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(
            x, self.weight + ((self.weight * 64).round() / 64 - self.weight).detach(), self.bias
        )


LOOK_ALIKES = {
    "a factor before the norm": lambda: variant(product=lambda m, a, b: Update.product(m, a, b) / 2),
    "root of the length": lambda: variant(product=lambda m, a, b: Update.product(m, a, b) / a.shape[-2] ** 0.5),
    "plain matrix product": lambda: variant(product=lambda m, a, b: torch.einsum("bikh,bkjh->bijh", a, b)),
    "one side detached": lambda: variant(product=lambda m, a, b: Update.product(m, a, b.detach())),
    "mask as a switch": lambda: variant(masked=lambda m, side, mask: side * (mask[..., None] > 0)),
    "mask ignored": lambda: variant(masked=lambda m, side, mask: side),
    "mask detached": lambda: variant(masked=lambda m, side, mask: side * mask.detach()[..., None]),
    "another shape": lambda: variant(forward=lambda m, x, mask: Update.forward(m, x, mask)[None]),
    "adds its input": lambda: variant(forward=lambda m, x, mask: x + Update.forward(m, x, mask)),
    "dropout": lambda: variant(forward=lambda m, x, k: nn.functional.dropout(Update.forward(m, x, k), 0.1)),
    "RMSNorm": lambda: with_child("second_norm", nn.RMSNorm(8, 1e-5)),
    "two epsilons": lambda: with_child("second_norm", nn.LayerNorm(8, 1e-6)),
    "quantized": lambda: with_child("last", Rounded(8, 16)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(name):
    report = trinorm.patch(LOOK_ALIKES[name]())
    assert report.skipped[""] and set(report.switched) == {"first_norm", "second_norm"}


def replace_forward(update):
    inner = update.a.forward
    update.a.forward = lambda z: inner(z).tanh()


INTERFERENCE = {
    "forward hook": lambda update: update.a.register_forward_hook(lambda module, args, y: y.tanh()),
    "pre-hook": lambda update: update.first_norm.register_forward_pre_hook(lambda module, args: args[0].tanh()),
    "backward hook": lambda update: update.last.register_full_backward_hook(lambda module, dx, dy: (2 * dx[0],)),
    "wrapped": lambda update: setattr(update, "valve", nn.Sequential(update.valve, nn.Tanh())),
    "forward replaced": replace_forward,
    "another class": lambda update: setattr(update.last, "__class__", Rounded),
    "another epsilon": lambda update: setattr(update.second_norm, "eps", 0.5),
}


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("name", INTERFERENCE)
def test_the_own_forward_runs_once_a_child_is_touched(x, device, name, patch_first):
    update = randomized(Update()).to(device)
    patched, _ = with_patched_copy(update, exclude=() if patch_first else Update)
    for each in (update, patched):
        INTERFERENCE[name](each)
    if not patch_first:
        trinorm.patch(patched, exclude=nn.LayerNorm)
    with ours():
        assert_same(output_and_gradients(patched, x), output_and_gradients(update, x), 0)


def test_fusing_resumes_when_a_hook_is_removed(x, device):
    patched, _ = with_patched_copy(Update().to(device))
    seen = []
    for register in (patched.a.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with torch.no_grad():
            with register(lambda module, args, y: seen.append(module)), ours():
                patched(x)
            with ours("triangle"):
                patched(x)
    assert seen.count(patched.a) == 2


def test_calls_that_are_not_for_a_kernel_behave_as_before(x, device):
    patched, _ = with_patched_copy(update := randomized(Update()).to(device))
    row_mask = torch.rand(2, 5, 1, device=device)
    with torch.no_grad(), ours():
        assert torch.equal(patched(x, scale=3), update(x, scale=3))
        assert torch.equal(patched(x, row_mask), update(x, row_mask))
        with pytest.raises(TypeError, match="multiple values"):
            patched(x, pair=x)
        patched.incoming = update.incoming = True
        assert torch.equal(patched(x), update(x))


def test_weights_stored_in_eight_bits_keep_the_own_forward(x, device):
    class Casting(nn.Linear):
        def forward(self, z):
            return nn.functional.linear(z, self.weight.to(z.dtype))

    patched, report = with_patched_copy(update := with_child("a", Casting(16, 8, bias=False)).to(device))
    assert "" in report.switched
    for each in (patched, update):
        each.a.to(torch.float8_e4m3fn)
    with torch.no_grad(), ours():
        assert torch.equal(patched(x), update(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_that_opts_out_of_autocast_keeps_its_dtype(x, device, compiled):
    def forward(module, x, mask=None):
        with torch.autocast(x.device.type, enabled=False):
            return Update.forward(module, x.float(), mask)

    patched, report = with_patched_copy(update := variant(forward=forward).to(device))
    assert "" in report.switched
    if compiled:
        torch.compiler.reset()
        patched.compile(fullgraph=True, backend="eager")
    with torch.no_grad():
        assert_same(patched(x), update(x))
        with torch.autocast(device.type, torch.bfloat16):
            assert_same(patched(x), update(x))
