"""Asking a model about pictures."""

from collections.abc import Sequence
from pathlib import Path

import torch
from peft import PeftModel

from demo.pictures import QUESTION, Picture
from finetune.chat.messages import Attachment, Message
from finetune.config.schema import ModelSection
from finetune.data.batches import collate
from finetune.models.pretrained import Pretrained

_MOST_TOKENS = 6


@torch.no_grad()
def answers(model_folder: Path, adapter: Path | None, pictures: Sequence[Picture]) -> list[str]:
    """Greedy answers, with the model loaded afresh and the adapter by peft. One that never stops ends in '...'."""
    pretrained = Pretrained.open(ModelSection(path=str(model_folder)))
    codec = pretrained.codec
    model = pretrained.load(torch.float32, torch.device("cpu"))
    if adapter:
        model = PeftModel.from_pretrained(model, adapter, torch_device="cpu").get_base_model()
    rows = [codec.prompt([Message("user", QUESTION, images=[Attachment(picture.path)])]) for picture in pictures]
    for _ in range(_MOST_TOKENS):
        batch = collate(rows, codec.images)
        last_places = torch.tensor(batch.lengths).cumsum(0) - 1
        logits = model.get_output_embeddings()(pretrained.family.hidden_states(model, batch)[last_places])
        for row, token in zip(rows, logits.argmax(1).tolist(), strict=True):
            row.add([token])
    texts = []
    for row in rows:
        reply = row.input_ids[-_MOST_TOKENS:]
        end = next((index for index, token in enumerate(reply) if token in codec.stop_ids), None)
        texts.append(codec.tokenizer.decode(reply[:end]).strip() + ("..." if end is None else ""))
    return texts
