"""A model in the style of 2024, which goes to the meta device in the way that its config's `spellings` say."""

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.nn.utils import skip_init
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class OwnConfig(PretrainedConfig):
    model_type = "chatglm"


class OwnBlock(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.mix = nn.Linear(16, 48, bias=False, device=device)
        self.dense = nn.Linear(16, 16, device=device)
        self.register_buffer("decay", 0.5 + torch.arange(16, device=device) / 32, persistent=False)

    def forward(self, hidden_states):
        query, key, value = self.mix(hidden_states).chunk(3, dim=-1)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return (hidden_states * getattr(self, "gain", 1) + self.dense(attended) * self.decay,)


def build(spelling):
    if spelling == "skip_init":
        return skip_init(OwnBlock)
    if spelling == "keyword":
        return OwnBlock(device=torch.device("meta"))
    if spelling == "positional":
        return OwnBlock("meta")
    if spelling == "init_empty_weights":
        with init_empty_weights():
            return OwnBlock()
    if spelling == "context":
        with torch.device("meta"):
            return OwnBlock()
    return {"plain": OwnBlock}[spelling]()


class OwnModel(PreTrainedModel):
    config_class = OwnConfig
    _tied_weights_keys = ["output_layer.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.max_sequence_length = config.max_length
        self.word_embeddings = nn.Embedding(config.padded_vocab_size, 16)
        self.layers = nn.ModuleList(map(build, config.spellings))
        # Given to a module whose own constructor has ended.
        self.layers[0].gain = nn.Parameter(torch.empty(16, device=None if config.spellings[0] == "plain" else "meta"))
        self.output_layer = nn.Linear(16, config.padded_vocab_size, bias=False)
        self.register_buffer("scale", torch.tensor(self.output_layer.weight.shape[1] / 20), persistent=False)
        if getattr(config, "ties", False):
            self.output_layer.weight = self.word_embeddings.weight

    def get_input_embeddings(self):
        return self.word_embeddings

    def forward(self, input_ids, use_cache=None, return_dict=None):
        hidden = self.word_embeddings(input_ids)
        for layer in self.layers:
            (hidden,) = layer(hidden_states=hidden)
        return CausalLMOutputWithPast(logits=self.output_layer(hidden) * self.scale)
