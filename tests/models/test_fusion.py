"""The fused modules against transformers, peft and plain autograd."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from finetune.chat.messages import Tokens
from finetune.data.batch import collate
from finetune.kernels.linear import linear
from finetune.models.activation_checkpointing import BlockRunner, Recomputation
from finetune.models.causal_lm import CausalLM
from finetune.models.family import find_blocks
from finetune.models.fusion import Fusion, projection_of
from finetune.models.registry import FAMILIES

SIZES = {"hidden_size": 16, "intermediate_size": 56, "num_hidden_layers": 2, "vocab_size": 50, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}


def plain_model(model_type, lora, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES | changes))
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    if lora:
        config = LoraConfig(r=2, target_modules=lora, rank_pattern={"v_proj": 3}, init_lora_weights=False)
        inject_adapter_in_model(config, model)
    return model


def fused_model(plain, *, offload=False):
    model = copy.deepcopy(plain)
    family = FAMILIES[model.config.model_type]
    family.enable_packing(model.config, 10_000)
    blocks = find_blocks(model)
    Fusion(family).apply(model)
    BlockRunner(blocks if offload else {}, [Recomputation(frozenset(blocks), tiles=True)], torch.device("cpu"))
    return CausalLM(model, family)


def rows(*lengths):
    torch.manual_seed(1)
    ids = [torch.randint(1, 50, [length]).tolist() for length in lengths]
    return [Tokens(own, [-100] * (len(own) // 3) + own[len(own) // 3 :]) for own in ids]


def plain_loss(model, sequences):
    logits = torch.cat([model(torch.tensor([row.input_ids]), use_cache=False).logits[0, :-1] for row in sequences])
    labels = torch.tensor([label for row in sequences for label in row.labels[1:]])
    return nn.functional.cross_entropy(logits, labels)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("lora", [None, "all-linear", ["q_proj", "v_proj"], ["down_proj"]], ids=str)
@pytest.mark.parametrize("model_type", ["glm", "glm4"])
def test_loss_and_gradients(model_type, lora, offload):
    plain, sequences = plain_model(model_type, lora), rows(40, 3, 21)
    causal_lm = fused_model(plain, offload=offload)
    losses = [-causal_lm(batch=collate(sequences, None)).log_probs.mean(), plain_loss(plain, sequences)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(
        *(
            {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
            for model in (causal_lm.model, plain)
        )
    )


@pytest.mark.parametrize("gated", [False, True])
def test_dropout_has_the_gradient_of_its_own_mask(gated):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5))
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["0"], lora_dropout=0.4, init_lora_weights=False), model)
    layer, inputs = model.double()[0], torch.randn(7, 12 if gated else 6, dtype=torch.float64, requires_grad=True)

    def seeded(inputs, *_adapter):
        torch.manual_seed(1)
        return linear(inputs, [projection_of(layer)], dropout=0.4 * layer.training, gated=gated)

    assert torch.autograd.gradcheck(seeded, [inputs, layer.lora_A["default"].weight, layer.lora_B["default"].weight])
    if not gated:
        torch.manual_seed(1)
        torch.testing.assert_close(layer(inputs), seeded(inputs))
        model.eval()
        torch.testing.assert_close(layer(inputs), seeded(inputs))


def test_an_mlp_keeps_only_its_input_its_wide_product_and_the_adapters_middles():
    mlp, widths = fused_model(plain_model("glm", lora="all-linear")).model.model.layers[0].mlp, []

    def note(tensor):
        widths.extend([] if isinstance(tensor, nn.Parameter) else [tensor.shape[-1]])
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        mlp(torch.randn(1, 9, 16, requires_grad=True))
    assert widths == [16, 2, 2 * 56, 2]


def test_no_tensor_is_square_in_the_length_or_has_all_the_logits():
    sizes = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    length = words = 3000
    causal_lm = fused_model(plain_model("glm", lora="all-linear", vocab_size=words))
    with Record():
        causal_lm(batch=collate(rows(length), None)).log_probs.sum().backward()
    assert max(sizes) < length * words / 8


def test_a_fused_pass_runs_on_the_meta_device():
    """Where there are no values, a stray CPU tensor or a host sync raises."""
    causal_lm = fused_model(plain_model("glm4", lora="all-linear").to("meta"))
    causal_lm(batch=collate(rows(9, 5), None).to("meta")).log_probs.sum().backward()
    assert all(parameter.grad.is_meta for parameter in causal_lm.parameters() if parameter.requires_grad)
