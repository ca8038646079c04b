"""The real pair blocks of the folding models."""

import copy
import pickle

import pytest
import torch
from support import folding
from support.patching import assert_same, kernels, ours, output_and_gradients, randomized, served, with_patched_copy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import trinorm
from trinorm.patch.call import Call, Manner
from trinorm.patch.proof.form import Form, dense
from trinorm.patch.proof.prove import prove
from trinorm.patch.state import recipe_of

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")

ALL = ("triangle", "triangle_attention", "transition")
PAIRS_ALONE = ["boltz", "openfold3", "openfold3_variant", "protenix_template", "esmfold2"]
TEMPLATES = ["openfold3_template", "openfold3_template_variant"]
FAMILIES = [*PAIRS_ALONE, *TEMPLATES, "boltz1", "boltz1_msa", "boltz2", "protenix", "esmfold"]


@pytest.fixture
def block(device):
    def build(family):
        module, arguments = getattr(folding, f"{family}_block")()
        patched, report = with_patched_copy(module := randomized(module).to(device).eval())
        assert report.switched[""].startswith("pair block"), report
        assert set(report.skipped.values()) <= {"trinorm has no kernel for it"}, report
        return patched, module, arguments, report

    return build


def seeded(module, arguments, z, mask, *, gradients=False, **flags):
    """The results, what became of the caller's pair representation, and the next random numbers."""
    torch.manual_seed(1)
    z = z.clone().requires_grad_(gradients)
    with torch.set_grad_enabled(gradients):
        outputs = module(*arguments(z, mask), **flags)
    results = dict(enumerate(outputs if isinstance(outputs, tuple) else [outputs]))
    results = {name: tensor for name, tensor in results.items() if tensor is not None}
    if gradients:
        loss = sum(tensor.sin().sum() for tensor in results.values())
        wanted = {"dz": z} | dict(module.named_parameters())
        results |= zip(wanted, torch.autograd.grad(loss, list(wanted.values())), strict=True)
    return results | {"z": z.detach(), "noise": torch.randn(z.shape, device=z.device)}


@pytest.mark.parametrize("family", FAMILIES)
def test_values_dtypes_and_random_numbers(family, block, z, mask, device):
    patched, module, arguments, report = block(family)
    for training in (True, False):
        actual, expected = (
            seeded(m.train(training), arguments, z, mask, gradients=training) for m in (patched, module)
        )
        assert_same(actual, expected, 5e-4)
        for x in (z, z.bfloat16()):
            with torch.autocast(device.type, torch.bfloat16):
                assert_same(*(seeded(each, arguments, x, mask) for each in (patched, module)), 8e-2)
    assert served(report)[""] == 6, report.summary()


@pytest.mark.parametrize("family", ["boltz2", "openfold3", "protenix", "esmfold2"])
def test_one_probe_serves_a_whole_stack(family):
    blocks = [getattr(folding, f"{family}_block")()[0] for _ in range(2)]
    trinorm.patch(nn.ModuleList(blocks))
    assert recipe_of(blocks[0]) is recipe_of(blocks[1]) is not None


@pytest.mark.parametrize("family", ["boltz", "openfold3"])
def test_on_the_kernels(family, block, z, mask):
    patched, module, arguments, _ = block(family)
    training = family == "boltz"
    options = {"gradients": True} if training else {"inplace_safe": True}
    with kernels(*ALL):
        actual, expected = (seeded(m.train(training), arguments, z[:1], mask[:1], **options) for m in (patched, module))
    assert_same(actual, expected, 5e-4)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", PAIRS_ALONE)
def test_no_pass_over_z_is_left_between_the_operations(family, training, block, z, mask, monkeypatch):
    patched, _, arguments, report = block(family)
    inputs, sizes = arguments(z, mask), []
    patched.train(training)(*inputs)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(Call, "launch", lambda call, operation, x, *_, **__: x)
    with Sizes():
        patched(*inputs)
    assert not report.fell_back
    assert max(sizes, default=0) < z[0].numel()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", ["openfold3", "openfold3_variant", "protenix", "protenix_template", *TEMPLATES])
def test_in_place_as_the_original(family, training, block, z, mask, device):
    patched, module, arguments, report = block(family)
    flags = {"inplace_safe": True, "chunk_size": 4} | ({"_mask_trans": False} if "variant" in family else {})
    for autocast in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            actual, expected = (seeded(m.train(training), arguments, z, mask, **flags) for m in (patched, module))
        assert_same(actual, expected, 8e-2 if autocast else 1e-4)
        assert not torch.equal(actual["z"], z)
    assert served(report)[""] == 2, report.summary()


@pytest.mark.parametrize(
    "family, flags",
    [
        ("boltz2", {"use_kernels": True, "chunk_size_tri_attn": 4}),
        ("openfold3", {"use_cueq_triangle_kernels": True, "inplace_safe": True}),
        (
            "protenix",
            {"triangle_multiplicative": "cuequivariance", "triangle_attention": "deepspeed", "inplace_safe": True},
        ),
        ("esmfold", {"chunk_size": 4, "residue_index": torch.arange(6)}),
    ],
)
def test_kernel_flags_need_no_package_and_keep_the_input(family, flags, block, z, mask):
    patched, module, arguments, report = block(family)
    assert_same(seeded(patched, arguments, z, mask, **flags), seeded(module, arguments, z, mask), 1e-4)
    assert served(report)[""] == 1


@pytest.mark.parametrize("family", ["boltz2", "openfold3", "openfold3_template", "protenix", "esmfold2"])
def test_a_long_input_is_proved_at_a_small_shape(family, block, device):
    patched, _, arguments, _ = block(family)
    recipe = recipe_of(patched)
    for length in (384, 2001):
        z, mask = torch.empty(1, length, length, 16, device="meta"), torch.empty(1, length, length, device="meta")
        given = recipe.signature.bind(arguments(z, mask), {})
        given |= {"inplace_safe": True, "chunk_size": 256} if "inplace_safe" in given else {}
        blanks = {name: dense(*each.shape) for name, each in given.items() if torch.is_tensor(each)}
        proof = prove(recipe, patched, Form(given | blanks, device), lambda is_large: not is_large)
        assert isinstance(proof.verdict, Manner), proof.verdict


def test_low_memory_overwrites_only_its_own_tensors(block, z, mask):
    patched, module, arguments, _ = block("boltz")
    trinorm.patch(patched, memory="low")
    with ours(*ALL) as calls:
        assert_same(seeded(patched, arguments, z, mask), seeded(module, arguments, z, mask), 1e-4)
    assert [keywords["inplace"] for _, keywords in calls] == [False, True, True, True, True]
    assert_same(*(seeded(each, arguments, z, mask, gradients=True) for each in (patched, module)), 5e-4)


def test_low_memory_keeps_each_of_the_callers_templates(block, z, mask):
    patched, module, arguments, _ = block("openfold3_template")
    trinorm.patch(patched, memory="low")
    assert_same(seeded(patched, arguments, z, mask), seeded(module, arguments, z, mask), 1e-4)


def test_a_block_that_checkpoints_inside_keeps_doing_so(z, mask, device):
    module, arguments = folding.openfold3_template_block(checkpoints=True)
    module.use_reentrant = False
    patched, report = with_patched_copy(module := randomized(module).to(device))
    with ours(*ALL):
        assert_same(*(seeded(each, arguments, z, mask, gradients=True) for each in (patched, module)), 5e-4)
    assert report.fell_back == {"": {"its forward checkpoints itself": 1}}


@pytest.mark.parametrize("path", ["tri_att_end", "tri_mul_in.linear_z", "ps_dropout_row_layer.dropout"])
def test_a_hook_on_a_child_still_runs(path, block, z, mask):
    patched, module, arguments, report = block("openfold3")
    hooks = [m.train().get_submodule(path).register_forward_hook(lambda _, args, y: 2 * y) for m in (patched, module)]
    with ours(*ALL):
        assert_same(*(seeded(each, arguments, z, mask) for each in (patched, module)), 1e-4)
    assert "" in report.fell_back and "" not in served(report)
    hooks[0].remove()
    seeded(patched, arguments, z, mask)
    assert served(report)[""] == 1


def test_a_changed_rate_or_a_replaced_child_takes_effect(block, z, mask):
    patched, module, arguments, _ = block("boltz")
    for each in (patched, module):
        each.train().dropout = 0.5
    assert_same(*(seeded(each, arguments, z, mask) for each in (patched, module)), 1e-4)
    for each in (patched, module):
        each.dropout, each.tri_mul_in, each.tri_att_end = 0.25, each.tri_mul_out, each.tri_att_start
    assert_same(*(seeded(each, arguments, z, mask) for each in (patched, module)), 1e-4)


def other_order(block, z, pair_mask):
    for step in (block.tri_mul_in, block.tri_mul_out, block.tri_att_start, block.tri_att_end):
        lines = (1, z.shape[1]) if step is block.tri_att_end else (z.shape[1], 1)
        z = z + (torch.rand(len(z), *lines, 1, device=z.device) >= 0) * step(z, pair_mask)
    return z + block.transition_z(z)


def test_a_block_that_computes_something_else_has_its_modules_switched_singly():
    block, _ = folding.boltz_block()
    own = type(block).forward
    forwards = {
        "output differs": other_order,
        "runs detach": lambda block, z, pair_mask: own(block, z.detach(), pair_mask) + 0 * z,
        "random numbers": lambda block, z, pair_mask: own(block, z, pair_mask) + 0 * torch.rand(()),
        "no known model": lambda block, pairs, pair_mask: own(block, pairs, pair_mask),
    }
    for reason, forward in forwards.items():
        other = copy.deepcopy(block)
        other.__class__ = type("Other", (type(block),), {"forward": forward})
        report = trinorm.patch(other)
        assert reason in report.skipped[""] and len(report.switched) == 5


def test_an_excluded_child_keeps_its_forward(block, z, mask):
    patched, module, arguments, _ = block("boltz")
    assert trinorm.patch(patched, exclude="transition_z").skipped[""] == "a module in it is excluded"
    with ours("triangle", "triangle_attention"):
        assert_same(*(seeded(each, arguments, z, mask) for each in (patched, module)), 1e-4)


def test_lora_stays_fused_and_so_does_a_pickle(block, z, mask):
    peft = folding.load("peft")
    patched, module, arguments, _ = block("boltz")
    patched = pickle.loads(pickle.dumps(patched))
    for each in (patched, module):
        torch.manual_seed(2)
        peft.get_peft_model(each, peft.LoraConfig(target_modules=["p_in", "linear_q", "fc3"], init_lora_weights=False))
    with ours(*ALL) as calls:
        assert_same(*(output_and_gradients(each, *arguments(z, mask)) for each in (patched, module)), 5e-4)
    assert all(keywords["add_input"] for _, keywords in calls)


@pytest.mark.parametrize(
    "family, training", [("boltz", True), ("openfold3", True), ("boltz2", False), ("protenix", False)]
)
def test_compiles_to_one_graph(family, training, block, z, mask, monkeypatch):
    patched, module, arguments, _ = block(family)
    monkeypatch.delenv("TRINORM_BACKEND", raising=False)
    torch.compiler.reset()
    graphs = []

    compiled = torch.compile(
        patched.train(training), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert_same(
        seeded(compiled, arguments, z[:1], mask[:1]), seeded(module.train(training), arguments, z[:1], mask[:1]), 1e-4
    )
    assert sum(str(node.target).startswith("trinorm.") for node in graphs[0].graph.nodes) >= 2


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_stack_follows_the_same_loss_curve(checkpointed, z, mask, device):
    stack = randomized(nn.ModuleList(folding.boltz_block()[0] for _ in range(2))).to(device)
    patched, report = with_patched_copy(stack)

    def curve(layers):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(layers.parameters(), lr=2e-3)
        for _ in range(6):
            y = z
            for layer in layers:
                y = checkpoint(layer, y, mask, use_reentrant=False) if checkpointed else layer(y, mask)
            loss = (y - z).square().mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            yield loss.item()

    actual, expected = list(curve(patched)), list(curve(stack))
    assert actual == pytest.approx(expected, rel=1e-3) and expected[-1] < 0.8 * expected[0]
    assert not report.fell_back


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["boltz", "openfold3"])
def test_a_cuda_graph_draws_new_dropout(family, block, z, mask):
    patched, module, arguments, report = block(family)
    with torch.no_grad():
        patched.train()(*arguments(z, mask))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = patched(*arguments(z, mask))
        for seed in (1, 2):
            torch.manual_seed(seed)
            graph.replay()
            torch.manual_seed(seed)
            assert_same(y, module.train()(*arguments(z, mask)), 1e-4)
    assert served(report)[""] == 2
