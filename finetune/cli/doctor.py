"""Check this machine and its libraries, and say how to fix each problem."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from finetune.data.cache import cache_folder
    from finetune.runtime.checks import check_machine
    from finetune.runtime.console import plain_console, printable

    with redirect_stdout(sys.stderr):
        findings = list(check_machine(cache_folder()))
    can_train = not any(finding.fatal for finding in findings)
    if arguments.json:
        print(json.dumps({"can_train": can_train, "checks": list(map(asdict, findings))}))
        return int(not can_train)
    console = plain_console(sys.stdout)
    for finding in findings:
        verdict = "error" if finding.fatal else "warning" if finding.fix else "ok"
        console.print(printable(f"{verdict:<8}{finding.subject:<14}{finding.found}"))
        if finding.fix:
            console.print(printable(f"{'':<22}{finding.fix}"))
    return int(not can_train)
