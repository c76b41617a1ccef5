"""Tiny randomly initialised language models, which need no download."""

from functools import cache

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, Tokenizer

torch.set_num_threads(1)  # at this size, more threads only add synchronisation overhead

CHAT_TEMPLATE = (
    "{% for message in messages %}<user>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
MODEL_DIMENSIONS = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # large, so that context and position matter
}


@cache
def _build_bpe():
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(["Score: sure likely impossible left Numbers"] * 2, special_tokens=["<end>"])
    return bpe.to_str()


def create_tiny_tokenizer(*, chat=True):
    bpe = Tokenizer.from_str(_build_bpe())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>")
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def create_tiny_model(model_type="llama", **settings):
    tokens = {"vocab_size": len(create_tiny_tokenizer()), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        model_type, **{**MODEL_DIMENSIONS, **tokens, "num_key_value_heads": 2, **settings}
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_tiny_model(directory, model_type="llama", *, chat=True, **settings):
    create_tiny_model(model_type, **settings).save_pretrained(directory)
    create_tiny_tokenizer(chat=chat).save_pretrained(directory)
    return str(directory)
