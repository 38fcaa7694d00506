"""Runs one rank of LLaMA-Factory in this process, where the null GPU can count it: `run_exp.py SETTINGS.json`."""

import json
import sys
from pathlib import Path

from llamafactory.train.tuner import run_exp

if __name__ == "__main__":
    run_exp(json.loads(Path(sys.argv[1]).read_text()))
