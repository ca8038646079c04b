"""What stays true of a model that is patched."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from support.patching import (
    Block,
    assert_same,
    kernels,
    ours,
    output_and_gradients,
    randomized,
    with_patched_copy,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import trinorm
from trinorm.patch.state import recipe_of
from trinorm.runtime.plan.graphs import without_graphs

BOTH = ("norm", "triangle")


@pytest.fixture
def model(device):
    return randomized(Block()).to(device)


@pytest.fixture
def x(device):
    return torch.randn(1, 5, 5, 16, device=device)


def assert_switched(patched, model, x):
    with torch.no_grad(), ours(*BOTH):
        assert_same(patched(x), model(x))


def test_parameters_hooks_and_an_earlier_optimizer_stay_valid(model, x):
    plain = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)]
    parameters, seen = dict(model.named_parameters()), []
    for module in (model.update, model.norm):
        module.register_forward_hook(lambda module, args, y: seen.append(module))
    trinorm.patch(model)

    assert seen == []
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    assert list(model.state_dict()) == list(plain.state_dict())
    assert isinstance(model.norm, nn.LayerNorm) and repr(model) == repr(plain)
    assert inspect.signature(model.update.forward) == inspect.signature(plain.update.forward)
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        each(x).square().mean().backward()
        optimizer.step()
    assert seen == [model.update, model.norm]
    assert_switched(model, plain, x)


def test_probing_leaves_weights_gradients_and_random_state_alone(model):
    model.add_module("noisy", type("NoisyNorm", (nn.LayerNorm,), {"forward": lambda self, x: torch.rand_like(x)})(4))
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    trinorm.patch(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(module.training for module in model.modules())


def test_patch_may_come_before_loading_and_moving(model, x):
    with torch.device("meta"):
        empty = Block()
        assert list(trinorm.patch(empty).switched) == ["update", "norm"]
        assert empty(torch.empty(1, 5, 5, 16)).shape == x.shape
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_switched(empty, model, x)
    with torch.no_grad(), ours(*BOTH):
        assert_same(empty.bfloat16()(x.bfloat16()), model.bfloat16()(x.bfloat16()), 3e-2)


def test_patch_works_inside_inference_mode_and_autocast(model, x, device):
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        patched, report = with_patched_copy(model)
        assert not report.skipped
        with ours(*BOTH):
            assert_same(patched(x), model(x), 3e-2)


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(model, x, clone):
    patched, _ = with_patched_copy(model)
    copied = clone(patched)
    trinorm.unpatch(randomized(patched))
    assert_switched(copied, model, x)
    trinorm.unpatch(copied)
    assert type(copied.norm) is nn.LayerNorm


def test_a_patched_model_is_freed_without_the_garbage_collector(model, x):
    patched, _ = with_patched_copy(model)
    gc.collect()
    weight = weakref.ref(patched.norm.weight)
    gc.disable()
    try:
        del patched
        assert weight() is None
    finally:
        gc.enable()


def test_a_second_call_changes_nothing_and_unpatch_restores(model, x):
    def insides():
        return [(type(module), dict(vars(module))) for module in model.modules()]

    original = insides()
    first = trinorm.patch(model, memory="low")
    patched = insides()
    assert patched != original
    assert trinorm.patch(model) == trinorm.patch(model, memory="low") == first
    assert insides() == patched
    trinorm.unpatch(model)
    assert insides() == original
    with ours():
        model(x)


@pytest.mark.parametrize("name, value", [("memory", "low"), ("precision", "float16")])
def test_options_reach_every_triangle_module(model, x, name, value):
    stack = nn.Sequential(model, copy.deepcopy(model))
    trinorm.patch(stack)
    trinorm.patch(stack, **{name: value})
    with ours(*BOTH) as calls:
        stack(x)
    assert [options[name] for operation, options in calls if operation == "triangle"] == [value, value]


def test_options_reach_trinorms_own_module_until_unpatch():
    module = trinorm.nn.TriangleMultiplication(8, precision="tf32")
    assert not trinorm.patch(module, memory="low").switched
    assert (module.precision, module.memory) == ("tf32", "low")
    trinorm.patch(module, precision="ieee")
    trinorm.patch(module, precision="float16")
    assert (module.precision, module.memory) == ("float16", "low")
    trinorm.unpatch(module)
    assert (module.precision, module.memory) == ("tf32", None)


@pytest.mark.parametrize("exclude", [["norm"], "norm", ["no*"], nn.LayerNorm, lambda model: [model.norm]])
def test_exclude(model, x, exclude):
    trinorm.patch(model)
    report = trinorm.patch(model, exclude=exclude(model) if inspect.isfunction(exclude) else exclude)
    assert list(report.switched) == ["update"] and report.skipped == {"norm": "it is excluded"}
    with torch.no_grad(), ours("triangle"):
        model(x)


def test_exclude_covers_what_a_module_contains(model):
    report = trinorm.patch(model, exclude=["update"])
    assert list(report.switched) == ["norm"]
    assert list(report.skipped) == ["update", "update.second_norm", "update.first_norm"]


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"precision": "bf16"}, ValueError, "precision is 'bf16'"),
        ({"memory": "high"}, ValueError, "memory is 'high'"),
        ({"exclude": ["nrom"]}, ValueError, "'nrom', which matches nothing"),
        ({"exclude": [3]}, TypeError, "exclude holds a int"),
    ],
)
def test_bad_arguments_change_nothing(model, options, error, message):
    with pytest.raises(error, match=message):
        trinorm.patch(model, **options)
    assert type(model.norm) is nn.LayerNorm


def test_a_state_dict_is_no_model(model):
    with pytest.raises(TypeError, match="model is a OrderedDict"):
        trinorm.patch(model.state_dict())


def test_the_report_prints_as_a_table():
    layers = [nn.RMSNorm(8), nn.PReLU(8), nn.RMSNorm(8), nn.Linear(8, 8), trinorm.nn.LayerNorm(8)]
    assert str(trinorm.patch(nn.Sequential(*layers))).splitlines() == [
        "Outcome   Modules  Class      First  Runs, or why not",
        "switched  2        RMSNorm    0      rms_norm",
        "skipped   1        LayerNorm  4      it already runs on trinorm's kernels",
        "2 switched, 1 skipped",
    ]


def test_the_report_follows_the_calls(model, x, monkeypatch):
    monkeypatch.delenv("TRINORM_BACKEND", raising=False)
    model.add_module("other", nn.GroupNorm(1, 4))
    report = trinorm.patch(model)
    assert report.summary().startswith("Ran fused: nothing")
    with torch.no_grad():
        model(x)
        model.update.a.register_forward_hook(lambda *_: None)
        model(x), model(x)
        copy.deepcopy(model)(x)
    assert report.fused == trinorm.patch(model).fused == {"update": 1, "norm": 3}
    assert report.fell_back == {"update": {"its child a is hooked or offloaded": 2}}
    assert report.summary().splitlines() == [
        "Ran fused: layer_norm (3 calls), triangle_multiply (1 call)",
        "Fell back: Update (2 calls): its child a is hooked or offloaded",
        f"Skipped: GroupNorm (1 module): {report.skipped['other']}",
    ]


def test_one_proof_serves_each_class_and_configuration():
    norms = [nn.LayerNorm(8, eps) for eps in (1e-3, 1e-3, 1e-4, 1e-3)]
    trinorm.patch(nn.Sequential(*norms))
    assert [recipe_of(norm) is recipe_of(norms[0]) for norm in norms] == [True, True, False, True]


def test_the_report_names_heavy_layers_and_torchscript_but_no_container():
    class AdaptiveLayerNorm(nn.Sequential):
        pass

    class OuterProductMean(nn.Linear):
        pass

    scripted = torch.jit.script(nn.Sequential(nn.LayerNorm(8)))
    report = trinorm.patch(nn.Sequential(AdaptiveLayerNorm(nn.LayerNorm(8)), OuterProductMean(8, 8), scripted))
    assert list(report.switched) == ["0.0"]
    assert list(report.skipped) == ["1", "2"] and "TorchScript" in report.skipped["2"]


def test_the_reference_does_not_count_as_fused(model, x, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "torch")
    monkeypatch.setitem(without_graphs, "transition", "the driver refused it")
    report = trinorm.patch(model)
    model(x)
    assert not report.fused and not report.fell_back
    assert report.summary().splitlines() == [
        "Ran fused: nothing",
        "Ran on torch: triangle_multiply (1 call), layer_norm (1 call): TRINORM_BACKEND is torch",
        "Without a CUDA graph: transition: the driver refused it",
    ]


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize("options", [{}, {"context_fn": selective}])
def test_checkpointing_from_the_very_first_call(model, x, options):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False, **options)

    patched, _ = with_patched_copy(Checkpointed(model))
    with ours(*BOTH):
        assert_same(output_and_gradients(patched, x), output_and_gradients(nn.Sequential(model), x))


@pytest.mark.parametrize("autocast", [False, True])
def test_compiles_to_one_graph(model, x, device, autocast):
    patched, _ = with_patched_copy(model)
    mask, tolerance = torch.rand(1, 5, 5, device=device), 5e-2 if autocast else 2e-5
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="aot_eager", dynamic=autocast)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        if autocast:
            with torch.no_grad(), kernels("triangle"):
                assert_same(patched(x, mask), model(x, mask), tolerance)
        else:
            assert_same(output_and_gradients(patched, x, mask), output_and_gradients(model, x, mask))


def test_a_compiled_model_notices_a_replaced_child(model, x):
    patched, _ = with_patched_copy(model)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    with torch.no_grad():
        compiled(x)
        for each in (patched, model):
            each.update.last = nn.Sequential(each.update.last, nn.Tanh())
        assert_same(compiled(x), model(x))


def test_transforms_and_tracers(model, x):
    patched, _ = with_patched_copy(model)
    assert_same(torch.vmap(patched)(x), model(x))
    assert_same(torch.fx.symbolic_trace(nn.Sequential(patched.norm))(x), model.norm(x))


@pytest.mark.parametrize("strict", [False, True])
def test_only_a_strict_export_holds_the_operators(model, x, strict, monkeypatch):
    patched, _ = with_patched_copy(model)
    monkeypatch.delenv("TRINORM_BACKEND", raising=False)
    program = torch.export.export(patched.requires_grad_(False), (x,), strict=strict)
    assert any(str(node.target).startswith("trinorm.") for node in program.graph.nodes) == strict
    assert_same(program.module()(x), model(x))


@pytest.fixture
def mesh(tmp_path, device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh(device.type, (1,))
    dist.destroy_process_group()


def gradients(model, x):
    model(x).sin().sum().backward()
    return [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()]


def test_ddp(model, x, mesh):
    patched, _ = with_patched_copy(model)
    parallel = nn.parallel.DistributedDataParallel(patched)
    torch.testing.assert_close(gradients(parallel, x), gradients(model, x), rtol=1e-4, atol=1e-4)
    assert_switched(parallel, model, x)


@pytest.mark.parametrize("patch_first", [True, False])
def test_fsdp2(model, x, mesh, patch_first):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    sharded = copy.deepcopy(model)
    if patch_first:
        trinorm.patch(sharded)
    for module in (sharded.update, sharded.norm, sharded):
        fully_shard(module, mesh=mesh)
    if not patch_first:
        assert not trinorm.patch(sharded).skipped
    torch.testing.assert_close(gradients(sharded, x), gradients(model, x), rtol=1e-4, atol=1e-4)
    assert_switched(sharded, model, x)
    trinorm.unpatch(sharded)
    assert isinstance(sharded.norm, FSDPModule)
    with torch.no_grad(), ours():
        assert_same(sharded(x), model(x))


@pytest.mark.gpu
def test_cuda_graph_captured_at_the_very_first_call(model, x):
    patched, _ = with_patched_copy(model)
    with torch.no_grad():
        expected = model(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = patched(x)
        graph.replay()
    assert_same(y, expected)
