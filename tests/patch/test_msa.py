"""The real MSA layers of the folding models."""

import os
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.accuracy import relative_error
from support.folding import esmfold2_layers, load
from support.patching import assert_same, kernels, randomized, served, with_patched_copy
from torch.utils._python_dispatch import TorchDispatchMode

from trinorm.patch.call import Call
from trinorm.patch.proof import prove

WIDTH, PAIR_WIDTH, SEQUENCES, TOKENS = 12, 16, 7, 6


def boltz(module="trunkv2"):
    block = load(f"boltz.model.modules.{module}").MSALayer(WIDTH, PAIR_WIDTH, 0.3, 0.25, 8, 2)
    return block, lambda m, z, msa_mask, pair_mask: (z, m, pair_mask, msa_mask.long())


def openfold3(outer_product_first=True, is_last=False):
    sizes = (
        WIDTH,
        PAIR_WIDTH,
        4,
        3,
        PAIR_WIDTH,
        8,
        2,
        2,
        "swiglu",
        2,
        0.3,
        0.25,
        outer_product_first,
        False,
        1e9,
        1e-8,
    )
    block = load("openfold3.core.model.latent.msa_module").MSAModuleBlock(*sizes, last_block=is_last)
    return block, lambda *tensors: [each[None] for each in tensors]


def protenix(is_last=False):
    block = load("protenix.model.modules.pairformer").MSABlock(WIDTH, PAIR_WIDTH, 3, is_last, 0.3, 0.25, 4, 8)
    return block, lambda m, z, msa_mask, pair_mask: (m[0], z[0], None)


def esmfold2(updates_msa=True):
    msa = {"hidden_size": WIDTH, "outer_hidden_size": 3, "outer_product_chunk_size": 4, "intermediate_size": 24}
    sizes = SimpleNamespace(
        msa_encoder=SimpleNamespace(**msa, num_attention_heads=2, head_dim=4),
        pairwise_hidden_size=PAIR_WIDTH,
        pair_transition_intermediate_size=32,
        chunk_size=None,
    )
    block = esmfold2_layers().EsmFold2MSAEncoderLayer(sizes, updates_msa)
    return block, lambda m, z, msa_mask, pair_mask: (m.transpose(1, 2).contiguous(), z, msa_mask.mT, pair_mask.bool())


FAMILIES = {
    "boltz": boltz,
    "boltz1": lambda: boltz("trunk"),
    "openfold3": openfold3,
    "openfold3 with the outer product last": lambda: openfold3(outer_product_first=False),
    "openfold3's last": lambda: openfold3(is_last=True),
    "protenix": protenix,
    "protenix's last": lambda: protenix(is_last=True),
    "esmfold2": esmfold2,
    "esmfold2's last": lambda: esmfold2(updates_msa=False),
}
MAIN = ["boltz", "openfold3", "protenix", "esmfold2"]
BOLTZ_CHUNKS = {"chunk_heads_pwa": True, "chunk_size_transition_msa": 32, "chunk_size_outer_product": 4}


@pytest.fixture
def block(device):
    def build(family):
        module, arguments = FAMILIES[family]()
        patched, report = with_patched_copy(module := randomized(module).to(device).eval())
        assert report.switched.get("", "").startswith("pair block with an alignment") and not report.skipped, report
        return patched, module, arguments, report

    return build


def draw(device, sequences=SEQUENCES):
    """No sequence has the last token, so its count is zero."""
    msa_mask = (torch.rand(1, sequences, TOKENS) > 0.3).float().index_fill_(-1, torch.tensor(-1), 0)
    pair_mask = ((torch.rand(1, TOKENS, TOKENS) > 0.2) | torch.eye(TOKENS).bool()).float()
    m, z = torch.randn(1, sequences, TOKENS, WIDTH), torch.randn(1, TOKENS, TOKENS, PAIR_WIDTH)
    return [each.to(device) for each in (m, z, msa_mask, pair_mask)]


def seeded(module, arguments, tensors, *, gradients=False, **flags):
    """The results, what became of the caller's alignment, and the next random numbers."""
    torch.manual_seed(1)
    m, z = (each.clone().requires_grad_(gradients) for each in tensors[:2])
    with torch.set_grad_enabled(gradients):
        outputs = module(*arguments(m, z, *tensors[2:]), **flags)
    results = {index: each for index, each in enumerate(outputs) if each is not None}
    if gradients:
        loss = sum(each.sin().sum() for each in results.values())
        wanted = {"dm": m, "dz": z} | dict(module.named_parameters())
        results |= zip(wanted, torch.autograd.grad(loss, list(wanted.values())), strict=True)
    return results | {"m": m.detach(), "noise": torch.randn(m.shape, device=m.device)}


def msa_layers(report):
    return [name for name, what in report.switched.items() if what.startswith(("outer_product", "pair_weighted"))]


@pytest.mark.parametrize("family", FAMILIES)
def test_values_gradients_and_random_numbers(family, block, device):
    (patched, module, arguments, report), tensors = block(family), draw(device)
    for training in (True, False) if family in (*MAIN, "boltz1") else (False,):
        results = (seeded(each.train(training), arguments, tensors, gradients=training) for each in (patched, module))
        assert_same(*results, 1e-3)
        assert not report.fell_back or (family, list(report.fell_back)) == ("protenix", ["msa_stack"]), report.summary()
    assert set(served(report)) > {"", *msa_layers(report)}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("boltz", {}),
        ("boltz", BOLTZ_CHUNKS),
        ("openfold3", {"inplace_safe": True, "chunk_size": 4}),
        ("protenix", {"inplace_safe": True, "chunk_size": 4}),
        ("esmfold2", {}),
    ],
)
def test_a_predictions_flags_and_dtypes_as_a_whole_and_singly(family, flags, block, device):
    (patched, module, arguments, report), (m, z, *masks) = block(family), draw(device)
    for is_hooked in (False, True):
        with torch.autocast(device.type, torch.bfloat16):
            results = (seeded(each, arguments, [m.bfloat16(), z, *masks], **flags) for each in (patched, module))
            assert_same(*results, 8e-2)
        assert set(report.fell_back) <= ({"", "msa_stack"} if is_hooked else set()), report.summary()
        for name in msa_layers(report):
            patched.get_submodule(name).register_forward_hook(lambda *_: None)
    assert "" in report.fell_back and [served(report)[name] >= 2 for name in msa_layers(report)] == [True, True]


@pytest.mark.parametrize("family", ["boltz", "openfold3", "esmfold2"])
def test_padded_tokens_get_what_the_model_gives_them(family, block, device):
    (patched, module, arguments, _), tensors = block(family), draw(device)
    tensors[3][:, -1], tensors[3][..., -1] = 0, 0
    ours, own = (seeded(each, arguments, tensors)[int(family == "boltz")] for each in (patched, module))
    assert_same(ours, own, 1e-3)


def test_boltzs_inner_block_overwrites_only_what_nobody_else_has_seen(block, device, monkeypatch):
    (patched, module, arguments, _), tensors, seen = block("boltz"), draw(device), []
    launch, in_place = Call.launch, []
    seeded(patched, arguments, tensors)

    def noting(call, operation, x, *args, **kwargs):
        in_place.extend([kwargs["inplace"]] if call.module is patched.pairformer_layer else [])
        return launch(call, operation, x, *args, **kwargs)

    monkeypatch.setattr(Call, "launch", noting)
    assert_same(*(seeded(each, arguments, tensors) for each in (patched, module)), 1e-3)
    assert in_place == [True] * 5
    patched.pairformer_layer.register_forward_pre_hook(lambda _, args: seen.extend([args[0], args[0].clone()]))
    seeded(patched, arguments, tensors)
    assert torch.equal(*seen)


def test_boltzs_chunks_keep_their_fp32_bias_under_autocast(device):
    module = randomized(load("boltz.model.layers.outer_product_mean").OuterProductMean(WIDTH, 4, 8)).to(device).eval()
    module.proj_o.bias.data *= 30
    (patched, report), (m, _, mask, _) = with_patched_copy(module), draw(device)
    with torch.no_grad(), mock.patch.dict(os.environ, TRINORM_BACKEND="triton"):
        exact = module(m, mask).double()
        with torch.autocast(device.type, torch.bfloat16):
            ours, own = (each(m, mask, 4) for each in (patched, module))
    assert report.fused == {"": 1} and ours.dtype == own.dtype == torch.float32
    assert relative_error(ours, exact) < 1.3 * relative_error(own, exact)


def test_a_deep_alignment_is_never_proved_at_its_own_size(block, device, monkeypatch):
    (patched, module, arguments, report), tensors = block("boltz"), draw(device, 150)
    compare, depths = prove.compare_exactly, []

    def noting(recipe, module, form):
        depths.extend(each.shape[1] for name, each in form.blanks.items() if name == "m")
        return compare(recipe, module, form)

    monkeypatch.setattr(prove, "compare_exactly", noting)
    monkeypatch.setattr(prove.verdicts, "recall", lambda key: None)
    assert_same(*(seeded(each, arguments, tensors, **BOLTZ_CHUNKS) for each in (patched, module)), 1e-3)
    assert depths and max(depths) < 10 and not report.fell_back


@pytest.mark.parametrize("family", ["boltz", "openfold3", "protenix"])
def test_no_pass_over_the_alignment_is_left_between_the_operations(family, block, device, monkeypatch):
    patched, _, arguments, report = block(family)
    m, *others = draw(device, 40)
    inputs, sizes = arguments(m.bfloat16(), *others), []
    patched = torch.autocast(device.type, torch.bfloat16)(patched.forward)
    torch.no_grad()(patched)(*inputs)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(
        Call, "launch", lambda call, operation, x, *_, residual=None, **__: x if residual is None else residual
    )
    with Sizes(), torch.no_grad():
        patched(*inputs)
    assert not report.fell_back and max(sizes, default=0) < 40 * TOKENS * WIDTH


def test_on_the_kernels_in_place(block, device):
    (patched, module, arguments, _), tensors = block("openfold3"), draw(device)
    for each in (patched, module):
        each.pair_stack.forward = lambda z, **_: z
    with kernels("outer_product_mean", "pair_weighted_average", "transition"):
        assert_same(*(seeded(each, arguments, tensors, inplace_safe=True) for each in (patched, module)), 1e-3)


@pytest.mark.parametrize("family", ["protenix", "esmfold2"])
def test_a_block_goes_on_where_no_kernel_serves(family, block, device, monkeypatch):
    (patched, module, arguments, _), tensors = block(family), draw(device)
    monkeypatch.setattr(import_module("trinorm.patch.call"), "attempt", lambda *_, **__: (None, "no kernel"))
    assert_same(*(seeded(each, arguments, tensors) for each in (patched, module)), 1e-3)


def test_another_rule_for_the_count_is_refused():
    original = load("boltz.model.layers.outer_product_mean").OuterProductMean

    class ByDepth(original):
        def forward(self, m, mask):
            a, b = (side(self.norm(m)) * mask[..., None] for side in (self.proj_a, self.proj_b))
            return self.proj_o(torch.einsum("bsic,bsjd->bijcd", a, b).flatten(-2) / m.shape[1])

    _, report = with_patched_copy(torch.nn.ModuleList([original(WIDTH, 3, 5), ByDepth(WIDTH, 3, 5)]))
    assert report.switched["0"].startswith("outer_product_mean") and "1" in report.skipped


def test_compiled_as_one_graph(block, device):
    (patched, module, arguments, _), tensors = block("boltz"), draw(device)
    for each in (patched, module):
        each.pairformer_layer.forward = lambda z, *_, **__: z
    graphs = []
    compiled = torch.compile(patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with kernels("outer_product_mean", "pair_weighted_average", "transition"):
        assert_same(*(seeded(each, arguments, tensors) for each in (compiled, module)), 1e-3)
    assert "outer_product_mean_forward" in graphs[0].code
