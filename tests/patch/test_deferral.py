"""A model's own operations in blocks of rows give what they give at once."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.folding import load
from support.patching import randomized
from torch import nn

import trinorm
from trinorm.bench.case import Draw
from trinorm.patch.deferral import steps
from trinorm.patch.deferral.joins import linear_of_joined
from trinorm.patch.deferral.mode import deferral
from trinorm.patch.deferral.steps import Deferred
from trinorm.patch.layers import whole_model
from trinorm.patch.models.boltz.whole import BOLTZ_2

LENGTH, WIDTH = 7, 4


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(steps, "BLOCK_BYTES", 400)
    with torch.no_grad():
        yield


@pytest.fixture
def x(device):
    return torch.randn(2, LENGTH, LENGTH, WIDTH, device=device)


def _set_row(x, y):
    x[:, 1] = y[:, 2].clone()
    return x


# Each makes, of two tensors of one shape, another, a view or one of them.
_OPERATIONS = (
    lambda x, y: x + y,
    lambda x, y: 1 - x * 0.5,
    lambda x, y: x.transpose(1, 2) - y,
    lambda x, y: x + y.transpose(1, 2),
    lambda x, y: torch.where(x > 0, x, torch.zeros_like(y)).float(),
    lambda x, y: F.linear(torch.cat([x, y], -1), torch.eye(WIDTH, 2 * WIDTH, device=x.device).roll(1, 1)),
    lambda x, y: F.layer_norm(x, (WIDTH,)),
    lambda x, y: F.layer_norm(x, (LENGTH, LENGTH, WIDTH)),
    *(lambda x, y, dim=dim: x.softmax(dim) + y.sum(dim, keepdim=True) for dim in (0, 1, 2, -1, -3)),
    lambda x, y: x.sum(0) * y.sum(dim=(0, 3)).unsqueeze(-1).cos() + y,
    lambda x, y: torch.cat([x, y], 1)[:, 3 : 3 + LENGTH],
    lambda x, y: x.repeat_interleave(2, 1)[:, :LENGTH] + y.repeat_interleave(2, 0)[:2],
    lambda x, y: F.one_hot((x > y).sum(-1).clamp(max=WIDTH - 1), WIDTH) + y,
    lambda x, y: torch.cat([y[..., :1], F.one_hot((x > 0).sum(-1).clamp(max=2), 3)], dim=3),
    lambda x, y: F.linear(torch.cat([F.one_hot((x > y).sum(-1), 5).float(), y], -1), y[0, 0, :4].repeat(1, 3)[:, :9]),
    lambda x, y: F.embedding((x > 0).long().sum(-1), y[0, 0]),
    lambda x, y: x.reshape(-1, WIDTH).cos().reshape(x.shape),
    lambda x, y: x.reshape(2, -1, WIDTH).relu().reshape(x.shape),
    lambda x, y: x.unsqueeze(1).squeeze(1).detach(),
    lambda x, y: x.float(),
    lambda x, y: x.mul_(0.5),
    lambda x, y: F.relu(x, True),
    lambda x, y: torch.add(y.clone(), 1, out=x),
    _set_row,
)


def _program(seed, start):
    choices, values = random.Random(seed), [start.clone(), start.flip(1)]
    for _ in range(10):
        values.append(choices.choice(_OPERATIONS)(*choices.choices(values[-3:], k=2)))
        if choices.random() < 0.5:
            del values[choices.randrange(len(values))]
    return values


def _sharing(tensors):
    return [[a.untyped_storage() is b.untyped_storage() for a in tensors] for b in tensors]


@pytest.mark.parametrize("large", [400, 1600])
def test_random_programs_keep_their_values_layouts_and_aliases(x, large):
    waited = 0
    for seed in range(150):
        expected = _program(seed, x)
        with deferral(large):
            actual = _program(seed, x)
            waited += sum(type(each) is Deferred for each in actual)
        assert {type(each) for each in actual} == {torch.Tensor}
        torch.testing.assert_close(actual, expected, check_stride=True, atol=1e-3, rtol=1e-3, msg=f"seed {seed}")
        assert _sharing(actual) == _sharing(expected), seed
    assert waited > 20


def test_a_wide_temporary_exists_only_in_blocks(device):
    index, weight, seen = torch.randint(9, (1, 40, 3), device=device), torch.randn(4, 9, device=device), []

    def one_hot(*args):
        seen.append(F.one_hot(*args))
        return seen[-1]

    def call(function):
        """Under its name, so that the mode takes it for torch's."""
        return torch.overrides.handle_torch_function(function, (), index, 9)

    with deferral(400):
        y = F.linear(call(one_hot).float(), weight)
    torch.testing.assert_close(y, weight.T[index])
    assert max(each.nbytes for each in seen) <= 400 and sum(each.shape[1] for each in seen) == 40


def test_a_result_does_not_wait_where_that_would_keep_more_alive(x):
    with deferral(400):
        assert type(x * 2) is Deferred
        assert type(x + x.flip(1)) is torch.Tensor
        assert type((x * 2).sum(-1)) is torch.Tensor


def test_an_operation_keeps_the_autocast_under_which_it_was_called(x):
    weight = torch.randn(16, WIDTH, device=x.device)

    def program():
        with torch.autocast(x.device.type, torch.bfloat16):
            narrow = F.linear(x, weight)
            with torch.autocast(x.device.type, enabled=False):
                wide = F.linear(x, weight)
            return narrow, wide.clone()

    with deferral(400):
        actual = program()
    torch.testing.assert_close(actual, program())


def test_what_needs_a_gradient_runs_at_once(x):
    with deferral(400), torch.enable_grad():
        (x.requires_grad_() * 2).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))


def test_a_tensor_that_outlives_an_error_still_has_its_values(x):
    with pytest.raises(KeyError), deferral(400):
        y = x * 2
        raise KeyError
    assert type(y) is Deferred and y.shape == x.shape
    assert torch.equal(y, x * 2)


def test_a_switched_norm_waits_with_the_weights_that_it_had(x):
    norm = randomized(nn.LayerNorm(WIDTH)).to(x.device)
    expected = norm(x)
    trinorm.patch(norm)
    with deferral(400):
        y = norm(x)
        assert type(y) is Deferred
        norm.bias.zero_()
        norm.weight = nn.Parameter(norm.weight.to("meta"))
    torch.testing.assert_close(y, expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_joined_features_reach_their_map_as_they_would_have(x, autocast):
    index, linear = (x > 0).sum(-1), randomized(nn.Linear(2 * WIDTH + 3, 40)).to(x.device)

    def program():
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            joined = torch.cat([x, F.one_hot(index, WIDTH + 1).float(), x[..., :2] > 0], -1)
            return linear(joined), joined

    with deferral(400):
        y, joined = program()
        assert y.step.call[0] is linear_of_joined
    torch.testing.assert_close((y, joined), program())


def test_compiled_code_gets_the_values_and_shows_what_it_overwrites(x):
    def overwrite(a, b):
        return a + b.zero_()

    expected = x * 2
    with deferral(400):
        first, second = x * 2, x * 2
        actual = torch.compile(overwrite, backend="eager")(first, x)
    torch.testing.assert_close((actual, second), (expected, expected))


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def _plus_one(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("is_scripted", [False, True])
def test_a_model_whose_code_bypasses_python_runs_again_at_once(x, is_scripted, monkeypatch):
    class Fork(nn.Module):
        def forward(self, feats):
            return after(feats["x"] * torch.rand((), device=x.device))

    def predict():
        torch.manual_seed(0)
        return model({"msa": x[..., 0], "x": x}), torch.rand(1, device=x.device)

    monkeypatch.setattr(whole_model, "LARGE", {False: 400})
    model, after = Fork().eval(), torch.jit.script(_plus_one) if is_scripted else _Doubled.apply
    for name in BOLTZ_2.children:
        model.add_module(name, nn.Identity())
    expected, report = predict(), trinorm.patch(model)
    torch.testing.assert_close([predict(), predict()], [expected, expected])
    assert "" in report.switched and report.fell_back == ({"": {steps.BYPASSED: 2}} if is_scripted else {})


def test_a_boltz_prediction_is_the_same(device, monkeypatch):
    load("boltz.model.models.boltz2")
    from trinorm.bench.suites.boltz_model import TINY, features, random_model

    monkeypatch.setattr(steps, "BLOCK_BYTES", 16_000)
    monkeypatch.setattr(whole_model, "LARGE", {False: 16_000})
    model, batch, seen = random_model(TINY, device), features(12, 20, Draw(device)), []
    # The templates' module is switched, and runs its own code where there are any.
    for part in model.rel_pos, model.template_module.a_proj:
        part.register_forward_hook(lambda module, args, y: seen.append((type(y), y)))

    def predict():
        torch.manual_seed(0)
        with torch.inference_mode():
            flags = {"max_parallel_samples": 2, "run_confidence_sequentially": True}
            return model(dict(batch), recycling_steps=1, num_sampling_steps=2, diffusion_samples=2, **flags)

    expected, report = predict(), trinorm.patch(model)
    assert "in blocks of rows" in report.switched[""]
    torch.testing.assert_close(predict(), expected, rtol=2e-3, atol=2e-2)
    assert [kind for kind, _ in seen] == [torch.Tensor] * 3 + [Deferred] * 3
    torch.testing.assert_close([y for _, y in seen[3:]], [y for _, y in seen[:3]])
    assert "Fell back" not in report.summary()
