"""The metrics of replies, against sacrebleu and against values worked out from their definitions."""

import pytest
import sacrebleu

from finetune.api import Call, Reply
from finetune.chat.replies import Answer
from finetune.scoring.metrics import MetricAccumulator, words


def scored(*pairs):
    sums = MetricAccumulator()
    for reply, wanted in pairs:
        reply, wanted = (each if isinstance(each, Answer) else Answer(each) for each in (reply, wanted))
        sums.add_reply(Reply("", [], "stop", **vars(reply)), wanted)
    return sums.reply_metrics()


def test_chinese_is_scored_by_its_characters():
    # 5 of the 6 characters match, 3 of the 5 pairs, and 5 in order.
    found = scored(("今天天气很好", "今天天气不好"))
    assert [found[key] for key in ("rouge1", "rouge2", "rouge_l")] == pytest.approx([5 / 6, 3 / 5, 5 / 6])
    assert found["bleu"] == pytest.approx(100 * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25)
    assert words("用GLM4回答：Ｃafé, Привет हिन्दी") == ["用", "glm4", "回", "答", "café", "привет", "हिन्दी"]


def test_bleu_is_that_of_the_corpus_and_calls_count_where_one_is_expected():
    pairs = [
        ("The cat sat on the mat.", "The cat is on the mat."),
        ("我喜欢吃苹果。", "我很喜欢吃苹果。"),
        ("", "No"),
        ("a", "a"),
    ]
    replies, references = zip(*pairs, strict=True)
    found = scored(*pairs)
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(replies, [references], tokenize="zh").score)
    assert (found["exact_match"], found["tool_call_accuracy"]) == (1 / 4, None)
    f, g, other = Call("f", {"a": 1, "b": 2}), Call("g", {}), Call("f", {"a": 1, "b": 3})
    calls = [([g, Call("f", {"b": 2.0, "a": 1})], [f, g]), ([other], [f]), ([], [f]), ([f], [])]
    assert scored(*([Answer("", "", each) for each in pair] for pair in calls))["tool_call_accuracy"] == 1 / 3
