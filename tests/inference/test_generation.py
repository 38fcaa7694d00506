"""Greedy output against the authors' code and transformers: alone, in batches, and split over ranks."""

import json
import shutil
import signal

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from finetune.api import FinetuneError, Sampling, UserError, load
from tests.support.families import TEXT_TYPES, VISION_TYPES, model_class, plain_inputs, write_data, write_family
from tests.support.inference import before_last_reply, generate, ids_of, plain_greedy, reference_greedy, reference_rows
from tests.support.native import CONVERSATIONS, write_native
from tests.support.oracle import load_legacy, open_model
from tests.support.runs import CASES, REFERENCE

EIGHT = Sampling(8)


@pytest.mark.parametrize("case", CASES)
def test_greedy_is_the_authors_alone_in_batches_and_split(case):
    folder, rows, greedy = REFERENCE / case / "model", reference_rows(case), reference_greedy(case)
    with load(folder) as model:
        assert [model.generate([row], EIGHT, batch_size=1)[0].token_ids for row in rows] == greedy
        for batch_size in (2, 8):
            assert ids_of(model.generate(rows, EIGHT, batch_size=batch_size)) == greedy
        (whole,) = model.decoder_bytes
    for ranks in (2, 4):
        with load(folder, tensor_parallel=ranks) as model:
            assert ids_of(model.generate(rows, EIGHT, batch_size=4)) == greedy
            # On 4 ranks each KV group is held twice, which in so narrow a model is 14% more.
            assert [size * ranks / whole for size in model.decoder_bytes] == pytest.approx([1] * ranks, abs=0.16)


def write_eight_heads(folder):
    """With biases everywhere, which only one rank may add."""
    shutil.copytree(REFERENCE / "glm-4/model", folder, ignore=shutil.ignore_patterns("model*"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_attention_heads": 8, "kv_channels": 8, "ffn_hidden_size": 104, "add_bias_linear": True}
    (folder / "config.json").write_text(json.dumps(config | {"padded_vocab_size": config["padded_vocab_size"] + 3}))
    torch.manual_seed(0)
    shapes = open_model(folder).base.named_parameters()
    save_file({name: torch.randn(p.shape) * 0.3 + ("norm" in name) for name, p in shapes}, folder / "model.safetensors")


def test_eight_heads_run_on_eight_ranks_and_other_counts_are_refused(tmp_path):
    write_eight_heads(folder := tmp_path / "model")
    plain, processor, rows = load_legacy(folder), open_model(folder).processor, ["Hello", "Name a colour.", "你好"]
    plain.generation_config.eos_token_id = list(processor.stop_ids)
    with load(folder, tensor_parallel=8) as model:
        prompts = [model._request(0, row).prompt.input_ids for row in rows]
        found = ids_of(model.generate(rows, EIGHT))
    assert found == [plain_greedy(plain, {"input_ids": torch.tensor([ids])}) for ids in prompts]
    with pytest.raises(UserError, match=r"The counts that work are 1, 2, 4, 8\."):
        load(folder, tensor_parallel=3)


@pytest.mark.parametrize("model_type", [*TEXT_TYPES, *VISION_TYPES])
def test_a_later_family_equals_transformers_with_and_without_an_adapter(tmp_path, model_type):
    tokenizer = write_family(folder := tmp_path / "model", model_type)
    _, rows = write_data(tmp_path, model_type in VISION_TYPES)
    prompts = [before_last_reply(plain_inputs(folder, tokenizer, row)[0], tokenizer) for row in rows]
    plain = model_class(model_type).from_pretrained(folder, experts_implementation="eager")
    base = [plain_greedy(plain, inputs) for inputs in prompts]
    linears = [name for name, each in plain.named_modules() if type(each) is torch.nn.Linear and "indexer" not in name]
    # The encoder is adapted in only some, so that it is streamed in the others.
    linears = [name for name in linears if "visual" not in name or "moe" in model_type]
    experts = ["experts.gate_up_proj", "experts.down_proj"] if "moe" in model_type else None
    config = LoraConfig(r=2, target_modules=linears, target_parameters=experts, init_lora_weights=False)
    plain = get_peft_model(plain, config)
    plain.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tuned = [plain_greedy(plain, inputs) for inputs in prompts]
    assert tuned != base
    for ranks in (1, 2):
        with load(tmp_path / "adapter", tensor_parallel=ranks) as model:
            with model.base():
                assert ids_of(model.generate(rows, EIGHT, batch_size=3)) == base
            assert ids_of(model.generate(rows, EIGHT, batch_size=3)) == tuned


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [("glm", {}), ("llama", {"tie_word_embeddings": True}), ("mistral", {"sliding_window": 5})],
)
def test_other_text_models_equal_transformers(tmp_path, model_type, fields):
    tokenizer = write_native(tmp_path, model_type, **fields | {"num_key_value_heads": 2})
    rows = [[{"role": "user", "content": texts[0]}] for texts in CONVERSATIONS]
    prompts = [tokenizer.apply_chat_template(row, add_generation_prompt=True, return_dict=False) for row in rows]
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    wanted = [plain_greedy(plain, {"input_ids": torch.tensor([ids])}) for ids in prompts]
    for ranks in (1, 2):
        with load(tmp_path, tensor_parallel=ranks) as model:
            assert ids_of(model.generate(rows, EIGHT)) == wanted


def test_an_unknown_kind_of_block_is_not_split(tmp_path):
    write_native(tmp_path, "phi3", num_key_value_heads=2, head_dim=8)
    with pytest.raises(UserError, match="do not know how to split"):
        load(tmp_path, tensor_parallel=2)


def test_the_reference_adapter_replies_as_under_peft_beyond_one_growth_of_the_cache():
    folder = REFERENCE / "chatglm3"
    plain = PeftModel.from_pretrained(load_legacy(folder / "model"), folder / "adapter").get_base_model()
    with load(folder / "model", folder / "adapter", tensor_parallel=4) as model:
        prompt = model._request(0, "Hello").prompt.input_ids
        object.__setattr__(model.processor, "stop_ids", [])
        object.__setattr__(model.processor, "context", None)
        (reply,) = model.generate(["Hello"], Sampling(20))
    assert reply.token_ids == plain_greedy(plain, {"input_ids": torch.tensor([prompt])}, 20)[: len(reply.token_ids)]
    with load(folder / "model", folder / "adapter") as model:
        object.__setattr__(model.processor, "stop_ids", [])
        object.__setattr__(model.processor, "context", None)
        (reply,) = model.generate(["Hello"], Sampling(300))
    logits = plain(torch.tensor([prompt + reply.token_ids])).logits[0, len(prompt) - 1 : -1]
    assert (reply.token_ids, reply.finish_reason) == (logits.argmax(1).tolist(), "length")


def test_in_16_bits_a_reply_does_not_depend_on_its_neighbours():
    rows, long = reference_rows("glm-4") * 2, Sampling(40)
    with load(REFERENCE / "glm-4/model", dtype="bf16") as model:
        assert ids_of(model.generate(rows, long)) == [model.generate([row], long)[0].token_ids for row in rows]


def test_sampling_follows_the_seed_and_the_flags():
    rows, greedy = reference_rows("glm-4"), reference_greedy("glm-4")
    with load(REFERENCE / "glm-4/model") as model:

        def sampled(batch_size=8, **flags):
            return ids_of(model.generate(rows, Sampling(8, **{"temperature": 1.0} | flags), batch_size=batch_size))

        assert sampled() == sampled(batch_size=1) != sampled(seed=1) != greedy
        assert sampled(top_k=1) == sampled(top_p=1e-6) == sampled(temperature=1e-5) == greedy
        plain, prompt = load_legacy(REFERENCE / "glm-4/model"), model._request(0, rows[0]).prompt.input_ids
        plain.generation_config.update(repetition_penalty=5.0, eos_token_id=list(model.processor.stop_ids))
        wanted = plain_greedy(plain, {"input_ids": torch.tensor([prompt])})
        assert sampled(temperature=0, repetition_penalty=5)[0] == wanted


def test_a_sampled_file_that_the_earlier_release_began_is_continued(tmp_path):
    """This row is as 27a3fa9 wrote it, with tokens that the seed no longer draws."""
    old = {"row": 1, "place": "data.jsonl:1", "question": "你好", "response": "w\ufffdrip\ufffd}\ufffd"}
    old |= {"token_ids": [119, 129, 296, 181, 125, 154], "finish_reason": "length", "content": old["response"]}
    old |= {"reasoning": "", "tool_calls": [], "reference": "", "reference_tool_calls": [], "key": "e727a167827fb531"}
    (tmp_path / "old.jsonl").write_text(json.dumps(old) + '\n{"row": 2, "pla')
    flags = "--max-new-tokens", 6, "--temperature", 0.8, "--top-p", 0.9, "--seed", 3
    job = REFERENCE / "glm-4/model", REFERENCE / "glm-4/data.jsonl", *flags
    assert generate(tmp_path / "old.jsonl", *job) == [old, *generate(tmp_path / "new.jsonl", *job)[1:]]


def test_the_ranks_leave_their_group_together_before_any_is_ended(monkeypatch):
    """NCCL's teardown waits for every rank, and so would hang on one that was killed first."""
    destroy, killed = torch.distributed.destroy_process_group, []
    with load(REFERENCE / "glm-4/model", tensor_parallel=2) as model:
        model.generate(["Hello"], EIGHT)
        (process,) = model._workers._processes
        monkeypatch.setattr(
            torch.distributed, "destroy_process_group", lambda: killed.append(process.exitcode) or destroy()
        )
    assert killed in ([None], [0]) and process.exitcode == 0
    assert not torch.distributed.is_initialized()


def test_a_lost_rank_is_an_error_and_no_hang():
    with load(REFERENCE / "glm-4/model", tensor_parallel=2) as model:
        model._workers._processes[0].kill()
        with pytest.raises(FinetuneError, match="rank has ended"):
            model.generate(["Hello"], EIGHT)
        with pytest.raises(FinetuneError, match="closed"):
            model.generate(["Hello"], EIGHT)


def test_ctrl_c_in_the_middle_of_a_pass_leaves_the_ranks_in_step():
    with load(REFERENCE / "glm-4/model", tensor_parallel=2) as model:
        block = model._shard.causal_lm.model.transformer.encoder.layers[1]
        with (
            block.register_forward_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT)),
            pytest.raises(KeyboardInterrupt),
        ):
            model.generate(["Hello"], EIGHT)
        assert ids_of(model.generate(reference_rows("glm-4"), EIGHT)) == reference_greedy("glm-4")
