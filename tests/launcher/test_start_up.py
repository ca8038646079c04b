"""What the folding tools get as they start."""

import importlib.util
from unittest import mock

import numpy as np
import pytest
import torch
from support.folding import load

from trinorm.bench.suites.boltz_model import TINY
from trinorm.launcher import protenix_norm, tools, truncated_normal, twister
from trinorm.launcher.checkpoints import hasten_boltz, hasten_protenix
from trinorm.launcher.truncated_normal import TruncatedNormal
from trinorm.patch.state import tensors

THE_TOOLS_WEIGHTS = """
import importlib, numpy, scipy.stats, torch
from trinorm.launcher.tools import _INITIALIZERS

scipys = scipy.stats.truncnorm
for name in _INITIALIZERS.values():
    module, results = importlib.import_module(name), []
    assert module.truncnorm is not scipys
    scipys.rvs, own = None, scipys.rvs
    for truncnorm in (module.truncnorm, scipys):
        module.truncnorm = truncnorm
        numpy.random.seed(0)
        module.trunc_normal_init_(weights := torch.empty(300, 200), scale=2.0)
        results.append((weights.tolist(), numpy.random.uniform()))
        scipys.rvs = own
    assert results[0] == results[1], name
"""

PROTENIX_WITH_ITS_DEFAULT_NORM = """
import sys, torch
from protenix.model.modules.primitives import Transition
from trinorm.bench.case import Draw
from trinorm.bench.suites.boltz_model import randomized

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
layer, x = randomized(Transition(16, 2).to(device), Draw(device)), torch.randn(5, 16, device=device, requires_grad=True)
norm = layer.layernorm1
z = torch.nn.functional.layer_norm(x, (16,), norm.weight, norm.bias)
expected = layer.linear_no_bias(torch.nn.functional.silu(layer.linear_no_bias_a(z)) * layer.linear_no_bias_b(z))
for ours, plain in ((norm(x), z), (layer(x), expected)):
    gradients = [torch.autograd.grad(y.sin().sum(), [x, *norm.parameters()], retain_graph=True) for y in (ours, plain)]
    torch.testing.assert_close((ours, gradients[0]), (plain, gradients[1]), rtol=1e-4, atol=1e-4)
print(type(norm).__name__, "protenix.model.layer_norm.torch_ext_compile" in sys.modules)
"""


@pytest.fixture
def truncnorm():
    return load("scipy.stats").truncnorm


def drawn(distribution, *args, **kwargs):
    np.random.seed(0)
    return distribution.rvs(*args, **kwargs), np.random.uniform()


@pytest.mark.parametrize("call", [{"a": -2, "b": 2, "scale": 0.05}, {"a": -3, "b": 3}, {"a": -0.1, "b": 3, "loc": 1}])
def test_the_quick_draws_are_scipys_and_leave_its_random_state(truncnorm, call, monkeypatch):
    expected, following = drawn(truncnorm, **call, size=100_000)
    monkeypatch.setattr(truncnorm, "rvs", pytest.fail)
    monkeypatch.setattr(truncated_normal, "_AT_ONCE", 30_000)
    values, next_number = drawn(TruncatedNormal(truncnorm), **call, size=100_000)
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-13, strict=True)
    assert next_number == following and np.array_equal(values.astype("f4"), expected.astype("f4"))


def test_even_draws_that_lie_between_two_floats_round_as_scipys(truncnorm, monkeypatch):
    floats = np.linspace(-1.9, 1.9, 1000, dtype="f4")
    shares = truncnorm.cdf(floats + np.spacing(floats).astype("f8") / 2, -2, 2)
    monkeypatch.setattr(truncnorm, "_random_state", mock.Mock(random=lambda size: shares))
    values = TruncatedNormal(truncnorm).rvs(a=-2, b=2, size=1000)
    assert np.array_equal(values.astype("f4"), truncnorm.ppf(shares, -2, 2).astype("f4"))


@pytest.mark.parametrize(
    "changed",
    [
        *({"a": 8, "b": 9}, {"b": np.inf}, {"a": [-1, -2]}, {"loc": np.ones(2)}, {"scale": 0}),
        *({"size": None}, {"size": (2, 2)}, {"size": 0}, {"random_state": 1}),
    ],
    ids=str,
)
def test_any_other_call_is_scipys_own(truncnorm, changed):
    call, quick = {"a": -2, "b": 2, "size": 2} | changed, TruncatedNormal(truncnorm)
    np.testing.assert_equal(drawn(quick, **call), drawn(truncnorm, **call))
    np.testing.assert_equal(quick.std(call["a"], b=call["b"]), truncnorm.std(call["a"], b=call["b"]))


def test_each_tool_draws_the_same_weights_without_scipys_sampler(launch):
    for module in tools._INITIALIZERS.values():
        load(module)
    launch(launch.write("job.py", THE_TOOLS_WEIGHTS))


@pytest.mark.parametrize("count", [0, 623, 624, 1249, 3_000_001])
@pytest.mark.parametrize("before", [0, 5])
def test_skipping_leaves_the_generators_as_drawing_does(before, count):
    def following(of_torch, of_numpy):
        torch.manual_seed(0), np.random.seed(0)
        torch.rand(before), np.random.random(before), of_torch(count), of_numpy(count)
        return torch.rand(700).tolist(), np.random.random(700).tolist()

    assert following(twister.skip_torch, twister.skip_numpy) == following(torch.rand, np.random.random)


def test_boltz_draws_no_weights_that_its_checkpoint_must_replace(tmp_path, monkeypatch):
    own, initialize = load("boltz.model.models.boltz2").Boltz2, load("boltz.model.layers.initialize")
    monkeypatch.setattr(own, "on_load_checkpoint", lambda model, checkpoint: None)
    monkeypatch.setattr(initialize, "truncnorm", truncnorm := mock.Mock(wraps=TruncatedNormal(initialize.truncnorm)))
    torch.save({"state_dict": own(**TINY).state_dict(), "pytorch-lightning_version": "2.5.0"}, tmp_path / "weights")
    hasten_boltz(quick := type("Quick", (own,), {}), notice=None)

    def loaded(cls, strict):
        torch.manual_seed(0), np.random.seed(0), truncnorm.reset_mock()
        model = cls.load_from_checkpoint(tmp_path / "weights", map_location="cpu", strict=strict, **TINY)
        return [tensors(part) for part in model.modules()], torch.rand(700), np.random.random(700)

    expected = loaded(own, True)
    for strict in (True, False):
        torch.testing.assert_close(loaded(quick, strict), expected, rtol=0, atol=0)
        assert truncnorm.rvs.called != strict


@pytest.mark.parametrize("strict", [True, False])
def test_nor_does_protenix(strict, monkeypatch):
    transition, layers = load("protenix.model.modules.primitives").Transition, load("protenix.model.triangular.layers")
    monkeypatch.setattr(layers, "truncnorm", truncnorm := mock.Mock(wraps=layers.truncnorm))

    class Runner:
        def __init__(self, configs):
            torch.manual_seed(0), np.random.seed(0), truncnorm.reset_mock()
            transition(64, 2)

    def following():
        Runner(mock.Mock(load_strict=strict))
        return torch.rand(700).tolist(), np.random.random(700).tolist()

    expected = following()
    hasten_protenix(Runner)
    assert following() == expected and truncnorm.rvs.called != strict


def test_full_collections_are_rare_only_until_a_tools_first_call_or_fork(launch):
    launch.write("boltz.py", "import torch")
    program = """
        import gc, os
        usual = gc.get_threshold()
        import boltz
        from models import Model

        assert gc.get_threshold() != usual and gc.get_threshold()[:2] == usual[:2]
        if not (child := os.fork()):
            os._exit(gc.get_threshold() != usual)
        assert os.waitpid(child, 0)[1] == 0
        Model()()
        assert gc.get_threshold() == usual
    """
    launch(launch.write("job.py", program))


@pytest.mark.parametrize("kind", ["none", "with_weight", "with_bias", "with_both"])
def test_the_answer_to_protenixs_extension(kind, device):
    names = {"none": [], "with_weight": ["weight"], "with_bias": ["bias"], "with_both": ["weight", "bias"]}[kind]
    x, upstream = torch.randn(2, 3, 5, 16, device=device)
    leaves = {"input": x.requires_grad_()} | {name: torch.randn(16, device=device).requires_grad_() for name in names}
    expected = torch.nn.functional.layer_norm(**leaves, normalized_shape=(16,), eps=1e-3)
    arguments = (x, x.shape[-1:], *map(leaves.get, names), 1e-3)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        y, *statistics = getattr(protenix_norm, f"forward_{kind}_affine")(*arguments)
        gradients = getattr(protenix_norm, f"backward_{kind}_affine")(upstream, *statistics, *arguments)
    expected.backward(upstream)
    wanted = [leaves[name].grad if name in leaves else None for name in ("input", "weight", "bias")]
    torch.testing.assert_close([y, *gradients], [expected, *wanted])


def test_protenix_builds_no_extension(launch):
    load("protenix.model.modules.primitives")
    launch.environment.pop("LAYERNORM_TYPE")
    output, errors = launch(launch.write("job.py", PROTENIX_WITH_ITS_DEFAULT_NORM))
    assert output == "FusedLayerNorm False\n"
    assert "unpatched" not in errors and "Skipped" not in errors, errors


@pytest.mark.skipif(importlib.util.find_spec("cuequivariance_torch") is not None, reason="cuEquivariance is installed")
@pytest.mark.parametrize("is_forced", [False, True])
def test_rf3_keeps_its_own_path_unless_the_program_chooses_cuequivariances(launch, is_forced):
    (launch.folder / "rf3" / "model" / "layers").mkdir(parents=True)
    probe = """
        try:
            import cuequivariance_torch
            SHOULD_USE_CUEQUIVARIANCE = True
        except ImportError:
            SHOULD_USE_CUEQUIVARIANCE = False
    """
    layers = """
        from foundry import SHOULD_USE_CUEQUIVARIANCE
        if SHOULD_USE_CUEQUIVARIANCE:
            import cuequivariance_torch as cuet
    """
    program = f"""
        import importlib.util, torch, trinorm
        if {is_forced}:
            import foundry
            assert not foundry.SHOULD_USE_CUEQUIVARIANCE
            foundry.SHOULD_USE_CUEQUIVARIANCE = True
        from rf3.model.layers import attention

        assert attention.SHOULD_USE_CUEQUIVARIANCE is {is_forced}
        assert not {is_forced} or attention.cuet.triangle_attention is trinorm.compat.triangle_attention
        assert importlib.util.find_spec("cuequivariance_torch") is None
    """
    launch.write("foundry.py", probe)
    launch.write("rf3/model/layers/attention.py", layers)
    launch(launch.write("job.py", program))


def test_an_extension_that_is_built_is_kept(launch):
    launch.write("fast_layer_norm_cuda_v2.py", "is_built = True")
    launch(launch.write("job.py", "import torch; from fast_layer_norm_cuda_v2 import is_built"))
