"""The legacy architecture at sizes unlike the reference cases', against transformers and the encoder's formulas."""

import json

import pytest
import torch
from PIL import Image
from torch.nn import functional
from transformers import GlmConfig, GlmForCausalLM

from demo.tiny_model import DECODER, write_model
from finetune.chat.messages import Attachment, Message
from tests.support.oracle import encode_file, legacy_logits, legacy_loss, load_legacy, open_model, plain_curve
from tests.support.results import assert_curve, tensors_in
from tests.support.runs import REFERENCE, train

# Heads that do not add up to the width, an odd grid, and an epsilon large enough to notice.
ENCODER = {"num_hidden_layers": 1, "hidden_size": 15, "intermediate_size": 7, "num_heads": 3, "patch_size": 5}
ENCODER |= {"image_size": 35, "layer_norm_eps": 0.3, "scaling_factor": 3}
FIELDS = DECODER | {"num_layers": 3, "hidden_size": 22, "ffn_hidden_size": 31, "num_attention_heads": 6}
FIELDS |= {"kv_channels": 8, "multi_query_group_num": 3, "rope_ratio": 7, "vision_config": ENCODER}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    write_model(folder, FIELDS)
    return folder


def as_native(folder, rope):
    config, stored = json.loads((folder / "config.json").read_text()), tensors_in(folder)
    heads, groups, width = (config[key] for key in ("num_attention_heads", "multi_query_group_num", "kv_channels"))
    sizes = {"vocab_size": "padded_vocab_size", "hidden_size": "hidden_size", "intermediate_size": "ffn_hidden_size"}
    sizes |= {"num_hidden_layers": "num_layers", "rms_norm_eps": "layernorm_epsilon"}
    model = GlmForCausalLM(
        GlmConfig(
            **{native: config[legacy] for native, legacy in sizes.items()},
            num_attention_heads=heads,
            num_key_value_heads=groups,
            head_dim=width,
            pad_token_id=None,
            rope_parameters={"partial_rotary_factor": 0.5, **rope},
        )
    )
    renames = {"transformer.embedding.word_embeddings": "model.embed_tokens", "transformer.output_layer": "lm_head"}
    renames |= {"transformer.encoder": "model", "final_layernorm": "norm", "self_attention.dense": "self_attn.o_proj"}
    renames |= {"dense_h_to_4h": "gate_up_proj", "dense_4h_to_h": "down_proj"}
    weights = {}
    for name, tensor in stored.items():
        for old, new in renames.items():
            name = name.replace(old, new)
        if "self_attention.query_key_value" in name:
            for letter, rows in zip("qkv", tensor.split([heads * width, groups * width, groups * width]), strict=True):
                weights[name.replace("self_attention.query_key_value", f"self_attn.{letter}_proj")] = rows
        elif not name.startswith("transformer."):
            weights[name] = tensor
    model.load_state_dict(weights)
    return model


def image_features(stored, pixels):
    w = {name.removeprefix("transformer.vision."): tensor.double() for name, tensor in stored.items()}

    def linear(name, x):
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(name, x, eps):
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], eps)

    x = functional.conv2d(pixels, w["patch_embedding.proj.weight"], w["patch_embedding.proj.bias"], stride=5)
    x = torch.cat([w["patch_embedding.cls_embedding"], x.flatten(1).T]) + w["patch_embedding.position_embedding.weight"]
    layer = "transformer.layers.0"
    q, k, v = (part.view(50, 3, 5) for part in linear(f"{layer}.attention.query_key_value", x).chunk(3, dim=1))
    mixed = torch.einsum("hqk,khd->qhd", (torch.einsum("qhd,khd->hqk", q, k) / 5**0.5).softmax(-1), v).flatten(1)
    x = x + norm(f"{layer}.input_layernorm", linear(f"{layer}.attention.dense", mixed), 0.3)
    inner = linear(f"{layer}.mlp.fc2", functional.gelu(linear(f"{layer}.mlp.fc1", x)))
    x = x + norm(f"{layer}.post_attention_layernorm", inner, 0.3)
    x = functional.conv2d(x[1:].T.reshape(15, 7, 7), w["conv.weight"], w["conv.bias"], stride=2).flatten(1).T
    u = functional.gelu(norm("linear_proj.norm1", linear("linear_proj.linear_proj", x), 1e-5))
    gated = functional.silu(linear("linear_proj.gate_proj", u)) * linear("linear_proj.dense_h_to_4h", u)
    return torch.cat([w["boi"][0], linear("linear_proj.dense_4h_to_h", gated), w["eoi"][0]]) / 3


@torch.no_grad()
def test_logits_with_an_image(folder, tmp_path):
    Image.radial_gradient("L").save(tmp_path / "image.png")
    spec, model = open_model(folder), load_legacy(folder)
    tokens = spec.processor.prompt([Message("user", "What?", images=[Attachment(tmp_path / "image.png")])])
    logits, batch = legacy_logits(spec, model, tokens)

    native = as_native(folder, {"rope_type": "default", "rope_theta": 70000.0}).double()
    text, length = native.model.embed_tokens(torch.tensor(tokens.input_ids)), len(tokens.input_ids)
    vectors = torch.cat([text[:4], image_features(tensors_in(folder), batch.pixel_values[0].double()), text[7:]])[None]
    positions = torch.tensor([[*range(5), *[5] * 9, *range(6, length)]])
    wanted = native(inputs_embeds=vectors, position_ids=positions, attention_mask=torch.ones_like(positions)).logits[0]
    torch.testing.assert_close(logits.double(), wanted, atol=2e-5, rtol=0)
    assert model.transformer.vision.linear_proj.norm1.eps == 1e-5


@torch.no_grad()
def test_chatglm2_32k_divides_the_positions(tmp_path):
    for file in (REFERENCE / "chatglm2/model").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | {"rope_ratio": 16})
    )
    ids = torch.arange(5, 200)[None]
    native = as_native(tmp_path, {"rope_type": "linear", "rope_theta": 10000.0, "factor": 16.0})
    torch.testing.assert_close(load_legacy(tmp_path)(ids).logits, native(ids).logits, atol=2e-5, rtol=0)


def test_curve_when_no_tensor_divides_among_the_ranks(folder, tmp_path):
    data, spec = REFERENCE / "glm-4v/data.jsonl", open_model(folder)
    settings = {"model.path": folder, "data.train": data, "train.steps": 3, "train.schedule": "constant"}
    train(tmp_path / "run", settings | {"train.learning_rate": 1e-3}, ranks=4, recipe="glm4v_full.yaml", by_block=True)
    rows = encode_file(spec, data)
    assert_curve(tmp_path / "run", plain_curve(load_legacy(folder), lambda m: legacy_loss(spec, m, rows), 3, 1e-3))
