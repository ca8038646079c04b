"""The real models and norm classes of transformers."""

import collections
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from support.patching import assert_same, kernels, output_and_gradients, randomized, served, with_patched_copy
from torch import nn

import trinorm

WIDTH = 24


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def test_smollm2_gives_the_same_logits(transformers, device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(device)
    with torch.no_grad():
        expected = model(**prompt).logits
        report = trinorm.patch(model)
        with kernels("norm"):
            logits = model(**prompt).logits
    assert len(report.switched) == 2 * model.config.num_hidden_layers + 1 and not report.skipped
    assert_same(logits, expected)
    assert tokenizer.decode(logits[0, -1].argmax()) == " Paris"


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3Text"])
def test_a_training_step_with_query_and_key_norms(transformers, device, family):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 16, "num_hidden_layers": 1}
    config = getattr(transformers, f"{family}Config")(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config)).to(device)
    patched, report = with_patched_copy(model)
    assert any("q_norm" in name for name in report.switched) and not report.skipped
    tokens = torch.randint(16, (2, 5), device=device)
    with kernels("norm"):
        for each in (model, patched):
            each(tokens, labels=tokens).loss.backward()
    assert_same(*({name: p.grad for name, p in each.named_parameters()} for each in (patched, model)), 1e-4)


def test_a_llama_norm_trains_on_features_made_in_inference_mode(transformers, device):
    llama = importlib.import_module("transformers.models.llama.modeling_llama")
    patched, _ = with_patched_copy(norm := randomized(llama.LlamaRMSNorm(WIDTH)).to(device))
    with torch.inference_mode():
        features = torch.randn(4, WIDTH, device=device)
    with kernels("norm"):
        for each in (patched, norm):
            each(features).sin().sum().backward()
    assert_same(patched.weight.grad, norm.weight.grad)


@pytest.mark.parametrize("offloaded", ["cpu", "disk"])
def test_a_model_loaded_with_a_device_map(transformers, device, tmp_path, offloaded):
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16, "num_attention_heads": 2}
    model = randomized(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2)))
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"], device.type)
    places |= {"model.layers.1": offloaded, "model.norm": "disk"}
    places = {name: 0 if place == "cuda" else place for name, place in places.items()}
    spread = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "disk"
    )
    report, tokens = trinorm.patch(spread), torch.randint(16, (1, 5), device=device)
    with torch.no_grad():
        expected = model.to(device)(tokens).logits
        with kernels("norm"):
            assert_same(spread(tokens).logits, expected)
        assert len(served(report)) == 5 and not report.skipped and spread.model.norm.weight.is_meta
        trinorm.unpatch(spread)
        with kernels():
            assert_same(spread(tokens).logits, expected)


def norm_classes(transformers):
    """Every module class with Norm in its name."""
    root = Path(transformers.__file__).parent
    for path in sorted(root.glob("models/*/modeling_*.py")):
        names = re.findall(r"^class (\w*Norm(?![a-z])\w*)\(", path.read_text(encoding="utf-8"), re.MULTILINE)
        try:
            module = names and importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
        except ImportError:
            continue  # the model needs an optional package
        yield from (cls for name in names if issubclass(cls := getattr(module, name), nn.Module))


def from_a_width(cls):
    """A norm without a weight may take no width, and its first argument is then its epsilon."""
    first = next(iter(inspect.signature(cls).parameters), "eps")
    try:
        return cls() if "eps" in first else cls(WIDTH)
    except (TypeError, AttributeError, ValueError):
        return None


def test_no_norm_class_is_wrong(transformers, device):
    """Run with -s for the counts."""
    x = torch.randn(2, 3, WIDTH, device=device) * torch.tensor([[5], [1e-2], [1e-3]], device=device) + 1e-3
    outcomes, seen = {}, set()
    for cls in norm_classes(transformers):
        if (norm := from_a_width(cls)) is None:
            continue
        patched, report = with_patched_copy(norm := randomized(norm).to(device))
        if "" not in report.switched:
            outcomes[cls] = "skipped", "its submodules are judged" if norm._modules else report.skipped[""]
            continue
        outcomes[cls] = "switched", report.switched[""]
        gate = [torch.randn_like(x)] if "gate" in report.switched[""] else []
        with torch.no_grad(), kernels("norm"):
            assert_same(patched(x, *gate), norm(x, *gate))
        # Most classes are copies of a few, and the interpreter is slow.
        code = tuple(each.__code__.co_code for each in vars(cls).values() if inspect.isfunction(each))
        if code not in seen:
            seen.add(code)
            assert_same(output_and_gradients(patched, x, *gate), output_and_gradients(norm, x, *gate))
            for dtype in (torch.float32, torch.bfloat16):
                assert_same_in_bf16(patched.to(dtype), norm.to(dtype), *(each.bfloat16() for each in (x, *gate)))

    print(f"\ntransformers {transformers.__version__}: {len(outcomes)} classes")
    for (outcome, detail), count in collections.Counter(outcomes.values()).most_common():
        print(count, outcome, detail, sep="\t")
    assert sum(outcome == "switched" for outcome, _ in outcomes.values()) >= 220
    by_name = {cls.__name__: outcome for cls, outcome in outcomes.items()}
    assert by_name["LlamaRMSNorm"] == by_name["T5LayerNorm"] == by_name["Gemma3nRMSNorm"] == ("switched", "rms_norm")
    assert by_name["GemmaRMSNorm"] == by_name["Qwen3NextRMSNorm"] == ("switched", "rms_norm, 1 + weight")
    assert by_name["CohereLayerNorm"] == by_name["OlmoLayerNorm"] == ("switched", "layer_norm")
    assert by_name["MambaRMSNormGated"] == ("switched", "rms_norm, silu gate first")
    assert by_name["Qwen3_5RMSNormGated"] == by_name["FalconH1RMSNormGated"] == ("switched", "rms_norm, silu gate last")
    assert {by_name[name][0] for name in ("SqueezeBertLayerNorm", "NoNorm")} == {"skipped"}


def assert_same_in_bf16(patched, norm, *inputs):
    with torch.no_grad():
        try:
            expected = norm(*inputs)
        except RuntimeError:
            return  # the class itself refuses this pair of dtypes
        assert_same(patched(*inputs), expected, 1e-2)


def test_one_class_is_judged_by_its_configuration(transformers):
    convnext = importlib.import_module("transformers.models.convnext.modeling_convnext").ConvNextLayerNorm
    cohere = importlib.import_module("transformers.models.cohere.modeling_cohere").CohereLayerNorm
    norms = {
        "last": convnext(WIDTH, data_format="channels_last"),
        "first": convnext(WIDTH, data_format="channels_first"),
        "shared": cohere(WIDTH),
        "per_head": cohere((4, WIDTH)),
    }
    report = trinorm.patch(nn.ModuleDict(norms))
    assert (list(report.switched), list(report.skipped)) == (["last", "shared"], ["first", "per_head"])
