"""Run a script on the null GPU: `python -m benchmarks.nullgpu [options] -- SCRIPT [arguments]`."""

import sys

from benchmarks.nullgpu.launch import main

sys.exit(main())
