"""Measures the time and memory of `finetune data` on 100,000 and 1,000,000 conversations: `make bench-data`.

Memory is the peak of a sum over the command and its workers. It is given as the proportional set size, which counts a
shared page once, and as the resident size, which counts it in each process.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.watch import MIB

_ENGLISH = (
    "the of and to in is that it for on with as this by from at which answer question model data train small large "
    "river market window garden letter number between because however explain describe compare 12 2024 3.5 API"
)
_CHINESE = "我们 可以 这个 问题 模型 数据 训练 方法 结果 因为 所以 如果 需要 一个 时间 ， 。"
_SAMPLE_SECONDS = 0.5


def _conversation(chance: random.Random) -> dict[str, Any]:
    """Make a conversation of one to three rounds and about 200 tokens. A third of them are in Chinese."""
    words, joint = (_CHINESE.split(), "") if chance.random() < 1 / 3 else (_ENGLISH.split(), " ")
    turns = [
        {"role": role, "content": joint.join(chance.choices(words, k=1 + int(chance.lognormvariate(scale, 0.7))))}
        for _ in range(chance.choice((1, 1, 2, 3)))
        for role, scale in (("user", 3.2), ("assistant", 4.1))
    ]
    return {"messages": turns}


def _write(path: Path, rows: int) -> None:
    chance = random.Random(0)
    opening, joint, closing = ("[", ",", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w", encoding="utf-8") as file:
        file.write(opening)
        for index in range(rows):
            file.write(joint * bool(index) + json.dumps(_conversation(chance), ensure_ascii=False))
        file.write(closing)


def _measure(model: str, data: Path, cache: Path) -> tuple[float, str, dict[str, Any]]:
    """Run `finetune data`, and return its seconds, its peak memory as text, and its report."""
    command = [sys.executable, "-m", "finetune", "data", "--recipe", "glm4_lora.yaml", "--json"]
    command += [f"model.path={model}", f"data.train={data}"]
    began, proportional, resident = time.perf_counter(), 0, 0
    with subprocess.Popen(command, env=os.environ | {"FINETUNE_CACHE": str(cache)}, stdout=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        while child.returncode is None:
            with suppress(psutil.Error):
                sizes = [each.memory_full_info() for each in (process, *process.children())]
                proportional = max(proportional, sum(size.pss for size in sizes))
                resident = max(resident, sum(size.rss for size in sizes))
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SAMPLE_SECONDS)
        seconds = time.perf_counter() - began
        if child.returncode or not child.stdout:
            raise SystemExit("finetune data failed")
        return seconds, f"{proportional / MIB:,.0f} ({resident / MIB:,.0f})", json.load(child.stdout)


def main() -> None:
    """Print a table row for each file format and size, with a cold cache and with a warm one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="zai-org/glm-4-9b-chat", help="only its config and tokenizer are read")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    heading = "| File | Rows | MiB on disk | Tokens | First start, s | Peak MiB (resident) | Second start, s |"
    lines = [heading, "|---" * 7 + "|"]
    for kind, suffix in (("JSON Lines", ".jsonl"), ("JSON array", ".json")):
        for rows in options.rows:
            folder = Path(tempfile.mkdtemp())
            try:
                _write(data := folder / f"data{suffix}", rows)
                first, memory, report = _measure(options.model, data, folder / "cache")
                second, _, again = _measure(options.model, data, folder / "cache")
                if report != again or report["rows"] != rows:
                    raise SystemExit(f"the reports are wrong:\n{report}\n{again}")
                size, tokens = data.stat().st_size / MIB, report["tokens"]
                lines.append(
                    f"| {kind} | {rows:,} | {size:,.0f} | {tokens:,} | {first:.1f} | {memory} | {second:.1f} |"
                )
            finally:
                shutil.rmtree(folder)
    print("\n".join(lines))


if __name__ == "__main__":
    main()
