"""The script that a launcher runs once for each rank.

For example: `deepspeed finetune/train.py --recipe glm4v_lora.yaml data.train=train.jsonl`.
"""

import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    # Until the rank has its own handler, Ctrl-C ends it without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Python puts a script's own folder first on the path, where our subpackages would shadow other libraries.
    package = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != package]
    if str(package.parent) not in sys.path:
        sys.path.insert(0, str(package.parent))

    from finetune.cli.rank import main

    sys.exit(main())
