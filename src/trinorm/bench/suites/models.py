"""A small Llama with random weights, patched and not."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import trinorm
from trinorm.bench.case import Call, Case, Contest, Draw, Scale, Suite, relative_error

Results = Mapping[str, Tensor]

# The widths of Llama 3.2 1B. A small vocabulary keeps the layers' share of the time as it is at full depth.
_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
_TINY_LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def _llama(device: torch.device, sizes: Mapping[str, int], draw: Draw) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config: Any = {**sizes, "num_hidden_layers": 4, "vocab_size": sizes["intermediate_size"]}
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        model: nn.Module = LlamaForCausalLM(LlamaConfig(**config))
    return randomized(model, draw).bfloat16()


def _llama_training(device: torch.device, *, sizes: Mapping[str, int], length: int, compiles: bool) -> Contest:
    draw = Draw(device)
    llama = _llama(device, sizes, draw).train()
    tokens = draw.integers(llama.config.vocab_size, 4, length)

    def step(model: nn.Module) -> Sequence[Tensor]:
        return torch.autograd.grad(model(tokens, labels=tokens, use_cache=False).loss, list(model.parameters()))

    def contender(name: str) -> Call:
        model = _with_liger(llama) if name == "Liger" else _copy(llama, name == "trinorm")
        if compiles:
            for layer in model.model.layers:
                layer.compile(dynamic=False, fullgraph=True)
        return partial(step, model)

    def named(gradients: Sequence[Tensor]) -> Results:
        # The embedding's gradient has come through every layer.
        return {"embedding": gradients[0], "norms": joined([each for each in gradients if each.dim() == 1])}

    names = ("trinorm", "torch.compile") if compiles else ("trinorm", "eager", "Liger")
    return judged_in_float32(
        {name: partial(contender, name) for name in names}, lambda: step(_copy(llama).float()), named
    )


def _llama_decoding(device: torch.device, *, sizes: Mapping[str, int], length: int) -> Contest:
    draw = Draw(device)
    llama = _llama(device, sizes, draw).eval()
    prompt, token = draw.integers(llama.config.vocab_size, 1, length + 1).split([length, 1], dim=1)

    @torch.no_grad()
    def decoder(model: nn.Module) -> Call:
        cache = model(prompt, use_cache=True).past_key_values

        @torch.no_grad()
        def step() -> Tensor:
            logits = model(token, past_key_values=cache, use_cache=True).logits
            cache.crop(-1)
            return logits

        return step

    contenders = {
        "trinorm": lambda: decoder(_copy(llama, patched=True)),
        "eager": lambda: decoder(llama),
        "Liger": lambda: decoder(_with_liger(llama)),
    }
    return judged_in_float32(contenders, lambda: decoder(_copy(llama).float())(), lambda logits: {"logits": logits})


def judged_in_float32(
    contenders: Mapping[str, Callable[[], Call]], exact: Call, named: Callable[[Any], Results]
) -> Contest:
    """Results are judged against the unpatched model in float32: these models do not run in float64."""
    expected = functools.cache(lambda: named(exact()))

    def errors(result: Any) -> dict[str, float]:
        return {name: relative_error(tensor, expected()[name]) for name, tensor in named(result).items()}

    return Contest(contenders, errors, tolerance=5e-2)


@torch.no_grad()
def randomized(model: nn.Module, draw: Draw) -> nn.Module:
    """Norms start as ones and zeros, and Boltz's output projections as zeros, where any kernel would pass."""
    for name, parameter in model.named_parameters():
        values = draw.normal(*parameter.shape)
        is_matrix = parameter.dim() == 2
        parameter.copy_(values * parameter.shape[1] ** -0.5 if is_matrix else 0.1 * values + name.endswith("weight"))
    return model


def _copy(model: nn.Module, patched: bool = False) -> Any:
    model = copy.deepcopy(model)
    if patched and (report := trinorm.patch(model)).skipped:
        raise RuntimeError(f"patch skipped modules: {report.skipped}")
    return model


def _with_liger(llama: nn.Module) -> Any:
    from liger_kernel.transformers.rms_norm import LigerRMSNorm

    model = _copy(llama)
    for name, norm in list(model.named_modules()):
        if name.endswith("norm"):
            replacement = LigerRMSNorm(len(norm.weight), norm.variance_epsilon)
            replacement.weight = norm.weight
            model.set_submodule(name, replacement)
    return model


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _cases(scale: Scale) -> Iterator[Case]:
    case = partial(Case, clocks=("wall",))
    sizes, length = (_TINY_LLAMA, 8) if scale == "tiny" else (_LLAMA, 2048)
    for compiles in (False, True) if scale == "full" else (False,):
        name = f"Llama, 4 × {length} tokens, training{', compiled' * compiles}"
        yield case(name, partial(_llama_training, sizes=sizes, length=length, compiles=compiles))
    yield case("Llama, decoding one token", partial(_llama_decoding, sizes=sizes, length=length // 8))


SUITE = Suite("A patched language model", _cases, plots=())
