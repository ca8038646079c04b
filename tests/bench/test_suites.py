"""The triangle suites' judge and the command line."""

import pytest
import torch
from typer.testing import CliRunner

import trinorm
from trinorm.bench.case import Draw
from trinorm.bench.measure import measure
from trinorm.bench.report import Report
from trinorm.bench.suites import SUITES, boltz_model, load_suite, prediction, update_definition
from trinorm.bench.suites.update_case import Update
from trinorm.cli import app

CPU = torch.device("cpu")


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """The command, on a machine without a GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setenv("TRINORM_BACKEND", "torch")
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, ["bench", *arguments])


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_sampled_entries_and_blocked_gradients_are_those_of_the_whole_update(direction, monkeypatch):
    monkeypatch.setattr(update_definition, "_GRADIENT_BLOCK", 4)
    x, weights, mask = Update(9, 6, 5, "fp32")._inputs(Draw(CPU))
    leaves = {name: tensor.double().requires_grad_() for name, tensor in {"x": x, **weights}.items()}
    named = trinorm.TriangleWeights(**{name: leaves[name] for name in weights})
    y = trinorm.triangle_multiply(leaves["x"], named, mask, direction=direction)
    rows, columns, upstream = torch.tensor([8, 0, 3]), torch.tensor([1, 7]), torch.randn_like(y)
    sampled = update_definition.exact_entries(x, weights, mask, direction, rows, columns)
    torch.testing.assert_close(sampled, y[:, rows][:, :, columns])
    y.backward(upstream)
    blocked = update_definition.exact_gradients(x, weights, mask, direction, upstream)
    torch.testing.assert_close(blocked, {name: leaf.grad for name, leaf in leaves.items()})


@pytest.mark.parametrize("arithmetic", ["bf16", "fp16", "autocast", "tf32", "fp32"])
@pytest.mark.parametrize("kind", [Update.inference, Update.training])
def test_every_arithmetic_passes_its_own_check(kind, arithmetic, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "torch")
    case = kind(Update(16, 32, 16, arithmetic), ["trinorm", "trinorm low", "eager"], clocks=())
    assert [(cell.status, cell.note) for cell in measure(case, CPU).cells] == [("ok", "")] * 3


@pytest.mark.parametrize("name", SUITES)
def test_case_names_are_distinct(name):
    names = [case.name for case in load_suite(name).cases("full")]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    "name",
    [
        "triangle",
        "lengths",
        "gpumode",
        "training",
        "portable",
        "sweep",
        "cards",
        "memory",
        "attention",
        "transition",
        "sharded",
        "norm",
        "widths",
        "calls",
    ],
)
def test_a_quick_run_without_a_gpu_saves_its_figures_and_says_what_they_are_not(name, bench, tmp_path):
    result = bench(name, "--quick", "--json", "figures.json", "--plot", "figures.png")
    assert result.exit_code == 0, result.output
    assert "not a kernel speed" in result.output and "speed-up" not in result.output and "µs" not in result.output
    report = Report.from_json((tmp_path / "figures.json").read_text(encoding="utf-8"))
    assert (report.suite, report.rows[-1].cell("trinorm").time > 0) == (name, True)
    assert (tmp_path / "figures.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["prediction", "diffusion", "sampler"])
def test_the_boltz_suites_run_and_leave_the_random_state_alone(name, bench, tmp_path):
    pytest.importorskip("boltz.model.models.boltz2", exc_type=ImportError)
    state = torch.get_rng_state()
    result = bench(name, "--quick", "--json", "figures.json", "--plot", "figures.png")
    assert result.exit_code == 0, result.output
    rows = Report.from_json((tmp_path / "figures.json").read_text(encoding="utf-8")).rows
    assert max(rows[0].cell("trinorm").errors.values()) < 1e-4
    assert any("diffusion" in cell.parts_us for cell in rows[0].cells if cell.contender == "eager") == (
        name == "prediction"
    )
    assert torch.equal(state, torch.get_rng_state())


def test_the_msa_suite_agrees_with_boltz_in_both_passes(bench, tmp_path):
    pytest.importorskip("boltz.model.layers.pair_averaging", exc_type=ImportError)
    result = bench("msa", "--quick", "--json", "figures.json")
    assert result.exit_code == 0, result.output
    rows = Report.from_json((tmp_path / "figures.json").read_text(encoding="utf-8")).rows
    errors = [row.cell("trinorm").errors for row in rows]
    assert [set(each) for each in errors] == [{"y"}, {"y"}, {"dm", "dw"}, {"dm", "dz", "dw"}]
    assert max(error for each in errors for error in each.values()) < 0.02


def test_the_pair_block_is_judged_on_the_same_dropout(bench, tmp_path):
    pytest.importorskip("boltz.model.layers.pairformer", exc_type=ImportError)
    result = bench("layer", "--quick", "--json", "figures.json")
    assert result.exit_code == 0, result.output
    rows = Report.from_json((tmp_path / "figures.json").read_text(encoding="utf-8")).rows
    assert [set(row.cell("trinorm").errors) for row in rows] == [{"update"}, {"dz", "dw"}, {"update"}]


def test_a_wrong_last_row_fails_the_run(bench, monkeypatch):
    right = trinorm.triangle_multiply
    monkeypatch.setattr(
        trinorm, "triangle_multiply", lambda *a, **k: right(*a, **k).index_fill_(1, torch.tensor(-1), 0)
    )
    result = bench("--quick")
    assert result.exit_code == 1
    assert "trinorm (wrong)" in result.output


def test_an_interrupted_run_keeps_the_cases_that_it_finished(bench, monkeypatch, tmp_path):
    right = trinorm.triangle_multiply

    def interrupt_the_second_case(x, *arguments, **options):
        if x.shape[1] == 128:
            raise KeyboardInterrupt
        return right(x, *arguments, **options)

    monkeypatch.setattr(trinorm, "triangle_multiply", interrupt_the_second_case)
    assert bench("lengths", "--quick", "--json", "figures.json").exit_code == 130
    assert len(Report.from_json((tmp_path / "figures.json").read_text(encoding="utf-8")).rows) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["triangel", "--quick"], "'triangel'"),
        ([], "--quick"),
        (["--quick", "--json", "absent/figures.json"], "absent/figures.json"),
        (["--quick", "--json", "."], "directory"),
        (["--quick", "--plot", "notes.txt"], ".png"),
        (["--quick", "--plot", "both.png", "--json", "both.png"], "both.png"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, cause, bench, tmp_path):
    result = bench(*arguments)
    assert result.exit_code == 2
    assert cause in result.output
    assert "contender" not in result.output
    assert not list(tmp_path.iterdir())


def test_sharpened_attention_has_the_logits_that_were_asked_for():
    pairformer = pytest.importorskip("boltz.model.layers.pairformer", exc_type=ImportError)
    layer = boltz_model.randomized(pairformer.PairformerNoSeqLayer(16, 0.0, 8, 2), Draw(CPU))
    z, mask, reached = torch.randn(1, 4, 4, 16), torch.ones(1, 4, 4), []

    def note(attention, inputs):
        q, k, _ = attention._prep_qkv(*inputs[:2], apply_scale=True)
        reached.append((q @ k.mT).abs().max().item())

    with torch.inference_mode():
        with prediction.sharpening(layer, 150):
            layer(z, mask)
        for attention in (layer.tri_att_start, layer.tri_att_end):
            attention.mha.register_forward_pre_hook(note)
        layer(z, mask)
    assert reached == pytest.approx([150, 150], rel=1e-3)
