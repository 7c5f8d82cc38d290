"""A tokenizer for the tiny models, whose words are w0, w1 and so on."""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def word_tokenizer(**special):
    vocabulary = {f"w{index}": index for index in range(130)} | {"<image>": 130}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", **special)
