import math

import pytest
import torch
from tokenizers import processors

from hf_quant_cli.evaluation import compare, layer_errors, log_probabilities
from hf_quant_cli.text_windows import cut_windows
from support.tiny import TOKENS, logits, packed_entries, quantized, tiny_model
from support.words import word_tokenizer


def test_figures_agree_with_torch_and_transformers():
    original = tiny_model(initializer_range=0.1)
    model, tokens = quantized(original, "int3"), torch.randint(131, (2, 100))
    result = compare(original, model, tokens)
    theirs, ours = (logits(each, tokens)[:, :-1] for each in (original, model))
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=each) for each in (theirs, ours))
    )
    assert result.tokens == 198
    assert result.kl == pytest.approx(float(kl.mean()), rel=1e-4)
    agreement = float((theirs.argmax(-1) == ours.argmax(-1)).float().mean())
    assert 0 < agreement < 1 and result.top1_agreement == pytest.approx(agreement)
    for each, perplexity in ((original, result.original_perplexity), (model, result.perplexity)):
        loss = each(tokens, labels=tokens).loss.item()
        assert perplexity == pytest.approx(math.exp(loss), rel=1e-4)
    kept = [log_probabilities(original, window) for window in tokens]
    assert compare(kept, model, tokens) == result


def test_tokens_that_a_model_rules_out():
    model = tiny_model()
    model.lm_head.register_forward_hook(
        lambda _, __, out: out.index_fill(-1, torch.tensor([3]), -math.inf)
    )
    result = compare(model, model, TOKENS)
    assert (result.kl, result.top1_agreement) == (0, 1)


def test_refusals():
    with pytest.raises(ValueError, match="not of one model"):
        compare(tiny_model(), tiny_model(vocab_size=140), TOKENS)
    with pytest.raises(ValueError, match="too short"):
        compare(tiny_model(), tiny_model(), [])


def test_windows():
    tokenizer, texts = word_tokenizer(bos_token="<image>"), ["w5 w6 w7", "w8 w9 w10 w11"]

    def cut(*arguments):
        return [window.tolist() for window in cut_windows(tokenizer, *arguments)]

    assert cut(texts, 3, 100) == [[5, 6, 7], [8, 9, 10]]
    assert cut([f"w5{' ' * 50}w6"] * 200, 4, 6) == [[5, 6, 5, 6], [5, 6]]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<image> $A", special_tokens=[("<image>", 130)]
    )
    assert cut(texts, 4, 5) == [[130, 5, 6, 7], [130, 8, 9]]


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "dbrx", "llama4_text", "jetmoe"])
def test_each_layer_has_its_own_error(model_type):
    original = tiny_model(model_type)
    coarse = next(iter(packed_entries(quantized(original)))).rpartition(".")[0]
    model = quantized(original, "int8", overrides={coarse: "int2"}, lm_head="int8")
    errors = layer_errors(original, model, TOKENS)
    assert all(any(map(name.startswith, errors)) for name in packed_entries(model))
    assert errors.pop(coarse) > 0.1
    assert all(0 < error < 0.03 for error in errors.values())
    assert not any(module._forward_hooks for module in original.modules())
