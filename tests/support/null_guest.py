"""Runs many cases in one process on the null GPU, and writes what each did: `null_guest.py CASES.json RESULTS.json`."""

import gc
import json
import os
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters as dynamo_counters

from benchmarks.nullgpu import counters
from benchmarks.nullgpu.steps import recorder
from finetune.api import Sampling, load
from finetune.cli.rank import run_rank
from finetune.distributed.transfers import Transfer
from finetune.training import run as training_run
from finetune.training import step
from finetune.training.trainer import Trainer


class _Trained(Exception):
    """The other ranks are this one's twins, and so cannot make a checkpoint with it."""


@contextmanager
def _output_of(result):
    with tempfile.TemporaryFile("w+") as file:
        stdout = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(stdout, 1)
            file.seek(0)
            result["output"] = file.read()


def _train(case, result):
    """Notes the counts of each step, from the end of the one before, and apart from them those of its micro-batches."""
    backward, advance, pending = step.accumulate_gradients, Trainer._advance, Counter()
    graphs = dynamo_counters["stats"]

    def counted_backward(model, objective, batch):
        pending.update(counters.take())
        compiled = graphs["unique_graphs"]
        total = backward(model, objective, batch)
        pending.update(inside := counters.take())
        inside.update(micro_batches=len(batch.micro_batches), compilations=graphs["unique_graphs"] - compiled)
        result.setdefault("micro_batches", []).append(inside)
        return total

    def counted_advance(self, *arguments):
        line = advance(self, *arguments)
        result.setdefault("steps", []).append(pending + counters.take())
        pending.clear()
        return line

    with ExitStack() as stack:
        stack.enter_context(patch.object(step, "accumulate_gradients", counted_backward))
        stack.enter_context(patch.object(Trainer, "_advance", counted_advance))
        if int(os.environ["WORLD_SIZE"]) > 1:
            stack.enter_context(patch.object(Trainer, "_save", side_effect=_Trained))
            stack.enter_context(suppress(_Trained))
        if case.get("plants_a_race"):
            stack.enter_context(patch.object(Transfer, "wait", lambda self: self.target))
        assert run_rank(case["train"]) == 0


def _generate(case, result):
    counters.take()
    with load(**case["load"]) as model:
        result["loading"] = counters.take()
        replies = model.generate(case["conversations"], Sampling(max_new_tokens=3))
        result["devices"] = sorted({parameter.device.type for parameter in model._shard.causal_lm.model.parameters()})
    result.update(generating=counters.take(), lengths=[len(reply.token_ids) for reply in replies])


def main(cases, results):
    recorder().follows_engine = False
    # One run has a few shapes for each kernel. All cases together have so many that torch would stop compiling them.
    torch._dynamo.config.recompile_limit = 64
    training_run.join_group = cache(training_run.join_group)
    found = {}
    with ExitStack() as stack:
        if os.environ.get("SANITIZE"):
            from torch.cuda._sanitizer import enable_cuda_sanitizer

            enable_cuda_sanitizer()
            # An early stop leaves the recomputation through an exception, in the middle of an operator.
            stack.enter_context(torch.utils.checkpoint.set_checkpoint_early_stop(False))
        for name, case in json.loads(cases.read_text()).items():
            result = found[name] = {}
            try:
                with _output_of(result):
                    (_train if "train" in case else _generate)(case, result)
            except Exception:
                result["error"] = traceback.format_exc()
            gc.collect()
    results.write_text(json.dumps(found))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
