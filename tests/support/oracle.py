"""Plain PyTorch in one process, one conversation at a time: what a run must agree with."""

import torch
from torch.nn.functional import cross_entropy
from transformers import get_scheduler

from finetune.chat.messages import Tokens
from finetune.config.schema import ModelSection, ReadOptions
from finetune.data.batch import collate
from finetune.data.formats import read_row
from finetune.models.build import load_weights
from finetune.models.quantization import bitsandbytes
from finetune.models.spec import ModelSpec


def open_model(folder, **settings):
    return ModelSpec.open(ModelSection(path=str(folder), **settings))


def load_legacy(folder):
    spec = open_model(folder)
    model = spec.construct(torch.float32)
    load_weights(model, [spec.weights], torch.float32, torch.device("cpu"))
    return model.eval()


@torch.no_grad()
def rounded_to(kind, model):
    """A plain model whose decoder has the weights that bitsandbytes' own round trip gives."""
    functional = bitsandbytes().functional
    for name, layer in model.named_modules():
        if type(layer) is torch.nn.Linear and ".layers." in name and "vis" not in name and "lora_" not in name:
            if kind == "int8":
                layer.weight.copy_(
                    functional.int8_vectorwise_dequant(*functional.int8_vectorwise_quant(layer.weight)[:2])
                )
            elif layer.in_features % 64 == 0:
                layer.weight.copy_(functional.dequantize_4bit(*functional.quantize_4bit(layer.weight, quant_type=kind)))
    return model


@torch.no_grad()
def experts_rounded(model):
    """The same for the routed experts, in nf4, one matrix at a time."""
    functional = bitsandbytes().functional
    for name, parameter in model.named_parameters():
        for matrix in parameter if ".experts." in name and parameter.ndim == 3 else ():
            matrix.copy_(functional.dequantize_4bit(*functional.quantize_4bit(matrix, quant_type="nf4")))
    return model


def messages_in(path):
    return [read_row(line, 1, ReadOptions(), path.parent.joinpath).messages for line in path.read_text().splitlines()]


def encode_file(spec, path):
    return [tokens for messages in messages_in(path) for tokens in spec.processor.encode(messages)]


def legacy_logits(spec, model, tokens):
    """For one sequence, with its batch. `model` may be wrapped by peft."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    batch = collate([tokens], spec.processor.images)
    return model.get_output_embeddings()(spec.family.hidden_states(model, batch)), batch


def legacy_loss(spec, model, rows):
    total = 0
    for tokens in rows:
        logits, batch = legacy_logits(spec, model, tokens)
        total += cross_entropy(logits[batch.logits_to_keep], batch.targets, reduction="sum")
    return total / supervised_count(rows)


def native_loss(model, rows):
    total = 0
    for tokens in rows:
        logits = model(torch.tensor([tokens.input_ids])).logits[0]
        total += cross_entropy(logits[:-1].float(), torch.tensor(tokens.labels[1:]), reduction="sum")
    return total / supervised_count(rows)


def supervised_count(rows):
    return sum(label != -100 for tokens in rows for label in tokens.labels)


def chatml_tokens(tokenizer, messages):
    """Ids from transformers, with labels from `<|im_start|>assistant\\n` to `<|im_end|>`."""
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    labels = [-100] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, return_dict=False))
            end = ids.index(tokenizer.convert_tokens_to_ids("<|im_end|>"), start) + 1
            labels[start:end] = ids[start:end]
    return Tokens(ids, labels)


def plain_curve(model, loss_of, steps, rate, schedule="constant_with_warmup", warmup=0, decay=0.0):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": decay},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate)
    scheduler = get_scheduler(schedule, optimizer, warmup, steps)
    curve = []
    for _ in range(steps):
        loss = loss_of(model)
        loss.backward()
        curve.append({"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(trained, 1.0).item()})
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return curve
