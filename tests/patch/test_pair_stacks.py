"""Stacks of Pairformer layers, which run as a whole in inference."""

import copy

import pytest
import torch
from support.folding import WIDTH, load
from support.patching import assert_same, randomized, served, with_patched_copy

import trinorm
from trinorm.ops.pairformer.api import PAIRFORMER
from trinorm.ops.pairformer.parts import PARTS, part_call
from trinorm.patch.layers import pair_stack
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.verify.random_pass import draw

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")


def boltz2():
    stack = load("boltz.model.layers.pairformer").PairformerModule(WIDTH, WIDTH, 2, 2, 0.25, 8, 2, v2=True)
    return stack, lambda z, mask: (z[:, 0].clone(), z, mask[:, 0], mask)


def boltz1():
    return load("boltz.model.modules.trunk").PairformerModule(WIDTH, WIDTH, 2, 2, 0.25, 8, 2), boltz2()[1]


def boltz_pairs():
    return load("boltz.model.layers.pairformer").PairformerNoSeqModule(WIDTH, 2, 0.25, 8, 2), lambda *pairs: pairs


def openfold3():
    stack = load("openfold3.core.model.latent.pairformer").PairFormerStack
    sizes = WIDTH, WIDTH, 8, 2, WIDTH, 8, 2, 2, "swiglu", 2, 0.25, False, None, 1e9
    return stack(*sizes, tune_chunk_size=True), boltz2()[1]


def protenix(single=WIDTH):
    module = load("protenix.model.modules.pairformer")
    stack = module.PairformerStack(0)
    stack.blocks.extend(module.PairformerBlock(2, WIDTH, single, WIDTH, 8, 2, 2) for _ in range(2))
    return stack, lambda z, mask: (z[0, 0].clone() if single else None, z[0], None)


def protenix_pairs():
    return protenix(0)


@pytest.fixture
def stack(device):
    def build(family, **options):
        module, arguments = family()
        patched, report = with_patched_copy(module := randomized(module).to(device).eval(), **options)
        assert report.switched[""].startswith("pair stack"), report
        return patched, module, arguments, report

    return build


@pytest.fixture
def attempts(monkeypatch):
    """The dtype of `z` in each run through a whole stack."""
    dtypes, in_turn = [], pair_stack.in_turn
    monkeypatch.setattr(pair_stack, "in_turn", lambda *call: dtypes.append(call[1]["z"].dtype) or in_turn(*call))
    return dtypes


@torch.no_grad()
def seeded(module, arguments, z, mask, **flags):
    """The results, and the next random numbers. Unless it is told that it may, it must not overwrite its inputs."""
    torch.manual_seed(1)
    outputs = module(*(inputs := arguments(z.clone(), mask)), **flags)
    if not flags.get("inplace_safe"):
        torch.testing.assert_close(inputs, arguments(z, mask), rtol=0, atol=0)
    results = enumerate(outputs if isinstance(outputs, tuple) else [outputs])
    return {at: each for at, each in results if each is not None} | {"noise": torch.randn(9, device=z.device)}


IN_PLACE = {"inplace_safe": True, "chunk_size": 4}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((each, {}) for each in (boltz2, boltz1, boltz_pairs, protenix_pairs)),
        *((openfold3, IN_PLACE), (protenix, IN_PLACE), (openfold3, {"_mask_trans": False})),
    ],
)
def test_values_dtypes_and_random_numbers(family, flags, stack, attempts, z, mask, device):
    patched, module, arguments, report = stack(family)
    assert_same(*(seeded(each, arguments, z, mask, **flags) for each in (patched, module)), 5e-4)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(*(seeded(each, arguments, z.bfloat16(), mask, **flags) for each in (patched, module)), 8e-2)
    assert (served(report), len(attempts)) == ({"": 2}, 2), report.summary()


@pytest.mark.parametrize("family", [boltz2, pytest.param(openfold3, marks=pytest.mark.gpu)])
def test_on_the_kernels_a_layer_packs_once_and_masks_are_read_once(family, stack, z, mask, monkeypatch):
    patched, module, arguments, _ = stack(family)
    monkeypatch.delenv("TRINORM_BACKEND", raising=False)
    with recording() as records:
        actual = seeded(patched, arguments, z[:1], mask[:1])
    assert_same(actual, seeded(module, arguments, z[:1], mask[:1]), 5e-4)
    names = [launch.name for launch, _ in records]
    assert (names.count("pack_kernel"), names.count("mask_kernel")) == (2, 3)


@pytest.mark.parametrize(("size", "dtypes"), [(1, [torch.float16]), (1e5, [torch.float16, torch.float32])])
def test_sixteen_bits_never_overflow(size, dtypes, stack, attempts, z, mask):
    patched, module, arguments, _ = stack(boltz_pairs, precision="bfloat16")
    with torch.no_grad():
        for each in (patched, module):
            each.layers[0].tri_mul_in.p_out.weight *= size
    assert_same(*(seeded(each, arguments, z, mask) for each in (patched, module)), 5e-2)
    assert attempts == dtypes


def test_without_room_for_its_workspace_it_takes_the_low_memory_paths(stack, z, mask, monkeypatch):
    (patched, module, arguments, report), in_turn = stack(boltz_pairs), pair_stack.in_turn

    def short_of_memory(operation, inputs, options):
        if not options.low_memory:
            raise torch.OutOfMemoryError
        return in_turn(operation, inputs, options)

    monkeypatch.setattr(pair_stack, "in_turn", short_of_memory)
    assert_same(*(seeded(each, arguments, z, mask) for each in (patched, module)), 5e-4)
    assert served(report) == {"": 1}


@pytest.mark.parametrize(("allowed", "arithmetic"), [(True, "tf32"), (False, "ieee")])
def test_every_part_is_planned_for_the_tf32_setting(allowed, arithmetic, monkeypatch):
    monkeypatch.setattr("trinorm.runtime.arithmetic.tf32_is_allowed", lambda device: allowed and device.type != "meta")
    case = next(iter(PAIRFORMER.cases.examples(False)))
    options = PAIRFORMER.check(draw(PAIRFORMER, case, torch.device("cpu")), None, *case.arguments)
    planned = [part_call(part, case.inputs, options, case.inputs["z"], case.inputs["s"])[1] for part in PARTS]
    assert {each.arithmetic for each in planned} == {arithmetic}


def hook(path):
    return lambda stack: stack.get_submodule(path).register_forward_hook(lambda module, args, y: y * 0.5)


def transpose(stack):
    weight = stack.layers[1].tri_mul_in.p_out.weight
    weight.data = weight.data.T


def add_bias(stack):
    last = stack.layers[1].transition_z.fc3
    last.bias = torch.nn.Parameter(9 * last.weight.data[:, 0])


CHANGES = {
    "hooked": hook("layers.1"),
    "hooked or": hook("layers.1.tri_att_end.mha.linear_o"),
    "layers differ": lambda stack: setattr(stack.layers[1].transition_z.norm, "eps", 0.5),
    "differ": transpose,
    "replaced": lambda stack: setattr(stack.layers[1].transition_z, "silu", torch.nn.Tanh()),
    "new bias": add_bias,
    "other children": lambda stack: stack.layers.append(stack.layers[0]),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_to_a_later_layer_is_seen(reason, stack, attempts, z, mask):
    patched, module, arguments, report = stack(boltz_pairs)
    seeded(patched, arguments, z, mask)
    for each in (patched, module):
        CHANGES[reason](each)
    for _ in range(2):
        assert_same(*(seeded(each, arguments, z, mask) for each in (patched, module)), 5e-4)
    # Only the call that finds the change starts on the earlier layers.
    assert reason in str(report.fell_back[""]) and len(attempts) <= 2


@pytest.mark.parametrize("path", ["layers.0", "layers.0.transition_z"])
def test_a_class_that_gets_another_forward_is_seen(path, stack, z, mask, monkeypatch):
    patched, module, arguments, _ = stack(boltz_pairs)
    seeded(patched, arguments, z, mask)
    own = (cls := type(module.get_submodule(path))).forward
    monkeypatch.setattr(cls, "forward", lambda *args, **kwargs: own(*args, **kwargs).clamp(max=1))
    assert_same(*(seeded(each, arguments, z, mask) for each in (patched, module)), 5e-4)


def skipping(self, z, pair_mask):
    return self.layers[0](z, pair_mask)


def halving(self, z, pair_mask):
    return self.layers[1](self.layers[0](z, pair_mask) / 2, pair_mask)


def forking(self, z, pair_mask):
    return [layer(z, pair_mask) for layer in self.layers][-1]


def returning_the_first(self, z, pair_mask):
    self.layers[1](z := self.layers[0](z, pair_mask), pair_mask)
    return z


def asking(self, z, pair_mask):
    for layer in self.layers:
        z = z if getattr(layer, "dropout", 0) else layer(z, pair_mask)
    return z


@pytest.mark.parametrize("forward", [asking, skipping, halving, forking, returning_the_first])
def test_any_other_loop_keeps_its_own_forward(forward, stack, attempts, z, mask, monkeypatch):
    monkeypatch.setattr(type(boltz_pairs()[0]), "forward", forward)
    patched, module, arguments, report = stack(boltz_pairs)
    assert_same(*(seeded(each, arguments, z, mask) for each in (patched, module)), 5e-4)
    assert "" in report.fell_back and not attempts


def test_training_and_excluded_layers_go_layer_by_layer(stack, attempts, z, mask):
    patched, module, arguments, report = stack(boltz_pairs)
    assert patched(z, mask).requires_grad
    assert_same(*(seeded(each.train(), arguments, z, mask) for each in (patched, module)), 5e-4)
    assert not report.fell_back
    trinorm.patch(partly := copy.deepcopy(module).eval(), exclude="layers.1.transition_z")
    seeded(partly, arguments, z, mask)
    assert not attempts


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16"}, {"memory": "low"}])
def test_real_sizes_in_a_graph_and_no_more_memory_than_layer_by_layer(options, device):
    from trinorm.bench.suites import pairformer

    module = pairformer.random_stack(device, 3)
    patched, report = with_patched_copy(module, **options)
    inputs, peaks, states = pairformer.random_inputs(module, 300, device), [], []
    exact = dict(enumerate(pairformer.predicted(module, inputs, autocast=False)))
    for training in (False, False, True, True):
        patched.training = training
        torch.cuda.reset_peak_memory_stats()
        results = pairformer.predicted(patched, inputs)
        peaks.append(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        assert_same(dict(enumerate(results)), exact, 5e-3)
        del results
        states.append(torch.cuda.default_generators[0].get_offset())
    assert report.fused[""] == 2 and peaks[1] <= peaks[3]
    assert states[1] - states[0] == states[3] - states[2] > 0


@pytest.fixture
def templates(device, attempts, z):
    def build(version="V2"):
        module = getattr(load("boltz.model.modules.trunkv2"), f"Template{version}Module")(WIDTH, 8, 2, 0.25, 8, 1)
        patched, report = with_patched_copy(module := randomized(module).to(device).eval())
        rows = {"template_frame_rot": (3, 3), "template_frame_t": (3,), "template_cb": (3,), "template_ca": (3,)}
        rows |= dict.fromkeys(("template_mask", "template_mask_cb", "template_mask_frame", "visibility_ids"), ())
        feats = {name: z.new_zeros(2, 1, z.shape[1], *sizes) for name, sizes in rows.items()}
        feats |= {"template_restype": z.new_ones(2, 1, z.shape[1], 33).long(), "asym_id": z.new_zeros(z.shape[:2])}
        return patched, module, feats, report

    return build


@pytest.mark.parametrize(("version", "autocast"), [("V2", True), ("", False)])
def test_an_empty_template_pass_is_skipped(version, autocast, templates, attempts, z, mask, device):
    patched, module, feats, report = templates(version)
    with torch.autocast(device.type, torch.bfloat16, autocast):
        results = [seeded(each, lambda z, mask: (z, feats, mask), z, mask) for each in (patched, module)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert (served(report), attempts) == ({"": 1}, []), report.summary()


SPOILERS = {
    "a template": lambda module, feats, z: feats["template_mask"][1].fill_(1),
    "infinite pairs": lambda module, feats, z: z[0, 0, 0].fill_(torch.inf),
    "a feature": lambda module, feats, z: feats["template_mask_cb"][0].fill_(torch.inf),
    "an overflow": lambda module, feats, z: module.pairformer.layers[1].tri_mul_in.p_in.weight.data.fill_(3e38),
    "a hook": lambda module, feats, z: module.pairformer.register_forward_hook(lambda *call: call[2] / 0),
    "a bias": lambda module, feats, z: setattr(module.u_proj, "bias", torch.nn.Parameter(torch.ones_like(z[0, 0, 0]))),
    "other code": lambda module, feats, z: setattr(module.relu.__class__, "forward", lambda self, x: x.sigmoid()),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_template_pass_that_may_not_give_zeros_runs(spoiler, templates, z, mask, monkeypatch):
    patched, module, feats, report = templates()
    monkeypatch.setattr(torch.nn.ReLU, "forward", torch.nn.ReLU.forward)
    for each in (patched, module):
        SPOILERS[spoiler](each, feats, z)
    actual, expected = (seeded(each, lambda z, mask: (z, feats, mask), z, mask) for each in (patched, module))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    assert expected[0].any() and "" not in served(report)
