"""The Llama example against transformers."""

import sys

import pytest
import torch
import transformers
from llama import Llama

from mha.torch import QuantizedWeight

LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "llama": (transformers.LlamaConfig, {}),
    "llama 3": (
        transformers.LlamaConfig,
        {"rope_parameters": LLAMA_3, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": (transformers.MistralConfig, {"sliding_window": 9, "head_dim": 24}),
    "qwen2": (
        transformers.Qwen2Config,
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}},
    ),
}
PROMPTS = [[5, 9, 2], [7], list(range(3, 40))]


def random_model(name, device):
    kind, settings = MODELS[name]
    config = kind(
        vocab_size=99,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith(("bias", "norm.weight")):
            parameter += 0.1 * torch.randn_like(parameter)
    return model.to(device).eval()


def assert_generates_like(source, prompts, count):
    """One pass of transformers over each whole text shows every logit and every greedy choice."""
    model = Llama(source)
    answers = zip(*model.generate(prompts, count), strict=True)
    texts = [[*prompt, *answer] for prompt, answer in zip(prompts, answers, strict=True)]
    hidden = model.prefill(texts, model.new_caches(len(texts), max(map(len, texts))))
    for prompt, text, states in zip(prompts, texts, hidden, strict=True):
        expected = source(torch.tensor([text], device=source.device)).logits[0]
        torch.testing.assert_close(model.logits(states), expected, rtol=1e-4, atol=5e-4)
        assert len(text) == len(prompt) + count
        assert text[len(prompt) :] == expected[len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_64_greedy_tokens(device, name):
    assert_generates_like(random_model(name, device), PROMPTS, 64)


def test_a_sequence_stops_alone(device):
    model = Llama(random_model("llama", device))
    free = list(model.generate(PROMPTS, 4))
    stop = free[1][2]
    expected = [
        [None if stop in column[: i + 1] else token for i, token in enumerate(column)]
        for column in zip(*free, strict=True)
    ]
    assert any(column[-1] is not None for column in expected)
    assert list(model.generate(PROMPTS, 4, [stop])) == [
        [*row] for row in zip(*expected, strict=True)
    ]


def test_quantised_models(device):
    source = random_model("llama", device)

    def logits(**settings):
        model = Llama(source, **settings)
        return model.logits(torch.cat(model.prefill(PROMPTS, model.new_caches(3, 40))))

    error = (logits(eight_bit_cache=True) - logits()).norm() / logits().norm()
    assert 0 < error < 0.05
    four_bits = logits(group_size=32)
    for module in source.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(QuantizedWeight.quantize(module.weight, 32).dequantize())
    torch.testing.assert_close(four_bits, logits(), rtol=1e-4, atol=5e-4)


def test_a_real_checkpoint(monkeypatch, capsys):
    import generate

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        source = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"cannot download {name}")
    prompts = [tokenizer.encode(text) for text in ("Once", "The three primary colours are")]
    assert_generates_like(source.requires_grad_(False), prompts, 64)

    arguments = ["--model", name, "--device", "cpu", "--prompt", "The capital of France is"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *arguments, "--tokens", "2"])
    generate.generate(generate.parse_options())
    assert "The capital of France is Paris" in capsys.readouterr().out
