"""Running the inference commands in this process, and what they are compared with."""

import json

import torch

from finetune.cli import main
from tests.support.runs import REFERENCE, expected


def finetune(*arguments, status=0):
    assert main(list(map(str, arguments))) == status


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def generate(output, model, data, *flags):
    finetune("generate", "--model", model, "--input", data, "--output", output, "--max-new-tokens", 8, *flags)
    return lines_of(output)


def evaluate(capsys, model, data, *flags):
    capsys.readouterr()
    finetune("eval", "--model", model, "--data", data, "--max-new-tokens", 8, "--json", *flags)
    return json.loads(capsys.readouterr().out)


def reference_rows(case):
    """With the images' paths made absolute."""
    text = (REFERENCE / case / "data.jsonl").read_text().replace('"images/', f'"{REFERENCE / case}/images/')
    return [json.loads(line) for line in text.splitlines()]


def reference_greedy(case):
    return [row["greedy"] for row in expected(case)["rows"]]


def ids_of(replies):
    return [reply["token_ids"] if isinstance(reply, dict) else reply.token_ids for reply in replies]


@torch.no_grad()
def plain_greedy(model, inputs, count=8):
    """transformers' own generation."""
    ids = inputs["input_ids"]
    found = model.generate(**inputs, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return found[0, ids.shape[1] :].tolist()


def before_last_reply(inputs, tokenizer):
    end = (inputs["input_ids"][0] == tokenizer.convert_tokens_to_ids("<|assistant|>")).nonzero().max() + 1
    return {
        key: value[:, :end] if key in ("input_ids", "mm_token_type_ids") else value for key, value in inputs.items()
    }
