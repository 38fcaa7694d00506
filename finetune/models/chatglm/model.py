"""The whole ChatGLM model, as a transformers model that peft can wrap."""

from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from finetune.data.batch import MicroBatch, PackedSequences
from finetune.models.chatglm.config import ChatGLMConfig
from finetune.models.chatglm.decoder import Decoder, RotaryEmbedding
from finetune.models.chatglm.vision import VisionModel


class Embedding(nn.Module):
    """The token embedding, in the wrapper that gives it its published name."""

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.padded_vocab_size, config.hidden_size)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Map ids, [...], to [..., hidden_size]."""
        return self.word_embeddings(input_ids)


class ChatGLMModel(nn.Module):
    """All the modules. The LM head, `output_layer`, is among them, but `forward` stops before it."""

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.embedding = Embedding(config)
        self.rotary_pos_emb = RotaryEmbedding(config)
        self.encoder = Decoder(config)
        self.output_layer = nn.Linear(config.hidden_size, config.padded_vocab_size, bias=False)
        if config.vision_config:
            self.vision = VisionModel(config)

    def forward(self, embeddings: torch.Tensor, position_ids: torch.Tensor, sequences: PackedSequences) -> torch.Tensor:
        """Map embeddings, [batch, tokens, hidden_size], to the last hidden states. Positions are [batch, tokens]."""
        return self.encoder(embeddings, rotary=self.rotary_pos_emb(position_ids), sequences=sequences)


class ChatGLMForConditionalGeneration(PreTrainedModel, GenerationMixin):
    """The model with the interface that transformers and peft expect. It has the authors' class name."""

    config_class = ChatGLMConfig
    base_model_prefix = "transformer"
    _supports_sdpa = True
    _keys_to_ignore_on_load_missing = (r"rotary_pos_emb\.inv_freq",)

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__(config)
        self.transformer = ChatGLMModel(config)
        self.post_init()
        # Our KV cache is not transformers', whose `generate` has to pass the whole sequence each time.
        self.generation_config.use_cache = False

    def get_input_embeddings(self) -> nn.Module:
        """Return the token embedding."""
        return self.transformer.embedding.word_embeddings

    def get_output_embeddings(self) -> nn.Module:
        """Return the LM head."""
        return self.transformer.output_layer

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **_options: Any
    ) -> CausalLMOutput:
        """Return the logits, [rows, tokens, vocab_size], of text without padding.

        Training and our own generation do not come this way: they go through `hidden_states`.
        """
        if attention_mask is not None and not attention_mask.all():
            raise ValueError("This model does not support padded rows. Call it with one row at a time.")
        length = input_ids.shape[1]
        position_ids = torch.arange(length, device=input_ids.device)[None]
        hidden = self.transformer(self.transformer.embedding(input_ids), position_ids, PackedSequences([length]))
        return CausalLMOutput(logits=self.transformer.output_layer(hidden))


def hidden_states(model: ChatGLMForConditionalGeneration, batch: MicroBatch) -> torch.Tensor:
    """Run a packed micro-batch up to the LM head, and return [tokens, hidden_size]."""
    transformer = model.transformer
    hidden = transformer.embedding(batch.input_ids) if batch.inputs_embeds is None else batch.inputs_embeds
    if batch.pixel_values is not None:
        hidden = batch.with_image_embeddings(hidden, transformer.vision(batch.pixel_values).flatten(0, 1))
    return transformer(hidden[None], batch.position_ids, batch.sequences)[0]
