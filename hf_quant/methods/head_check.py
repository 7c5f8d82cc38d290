"""A warning for an output head whose rounding is likely to spoil the logits."""

import warnings

from torch import Tensor

from hf_quant_kernels.formats import PackedWeight

from .guesses import column_steadiness

SAMPLED_TOKENS = 1024
# This was set on the heads of GPT-2, SmolLM2-135M and Granite 1B, in twelve settings each. All that
# added a KL of 0.1 or more lie above it, and only one other does.
MOST_LOGIT_NOISE = 0.04


def warn_of_a_noisy_head(name: str, weight: Tensor, packed: PackedWeight) -> None:
    """Warn if the errors, each weighed by its column's steadiness, rival the logits' own spread."""
    rows = slice(None, None, max(1, len(weight) // SAMPLED_TOKENS))
    original = weight[rows].float()
    errors = packed.select_rows(rows).decode() - original
    # A column of zeros is steady too, but it shifts no logit, so its input need not be large.
    steadiness = column_steadiness(original)[1].where(original.any(0), 1)
    noise = (errors.var(0, correction=0) * steadiness).sum()
    if noise > MOST_LOGIT_NOISE * original.var(0, correction=0).sum():
        warnings.warn(
            f"hf_quant: {name} makes the model's logits, and as {packed.layout.format} it is "
            "likely to harm them badly. Give `embeddings` and `lm_head` more bits, or leave them "
            "out. `hf-quant eval` measures the loss.",
            stacklevel=1,
        )
