"""Tiny checkpoints written by transformers itself."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from finetune.chat.messages import Tokens

CONTROLS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CONVERSATIONS = [
    ["Hello", "Hi there."],
    ["Name a colour.", "Green.", "Another?", "红色"],
    ["A longer question, which fills more of a pass than the others do.", "Yes."],
    ["2 + 2", "4", "And twice that?", "8", "Thanks", "Any time."],
]
_SIZES = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "num_attention_heads": 6}
_SIZES |= {"num_key_value_heads": 3, "head_dim": 12, "max_position_embeddings": 256, "initializer_range": 0.1}


def write_tokenizer(folder, template=TEMPLATE, tags=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(CONTROLS)
    backend.add_tokens(list(tags))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=template)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_native(folder, model_type, template=TEMPLATE, tags=(), **fields):
    """`tags` become tokens that are not marked as special."""
    tokenizer = write_tokenizer(folder, template, tags)
    stops = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>"])
    ids = {"vocab_size": len(tokenizer), "pad_token_id": stops[0], "bos_token_id": None, "eos_token_id": stops[0]}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(_SIZES | ids | fields)))
    model.generation_config = GenerationConfig(eos_token_id=stops)
    model.save_pretrained(folder, max_shard_size="100KB")
    return tokenizer


def expected_tokens(tokenizer, texts):
    """The template's ids and the closing `<|user|>`, supervised from after each `<|assistant|>` to the next role."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    ids = [*tokenizer.apply_chat_template(messages, return_dict=False), tokenizer.convert_tokens_to_ids("<|user|>")]
    return Tokens(ids, labels_for(tokenizer, ids))


def labels_for(tokenizer, ids):
    user, assistant = tokenizer.convert_tokens_to_ids(["<|user|>", "<|assistant|>"])
    labels, replying = [], False
    for token in ids:
        labels.append(token if replying else -100)
        replying = token == assistant or (replying and token != user)
    return labels
