"""How a back end starts the wrapper: `python -m job_wrapper.wrapper PLAN`. It is not for users.

PLAN is a file with a plan's JSON, so no command passes through a shell's quoting. With `-` the
plan is the first line of standard input, whose end then cancels the run: it cannot outlive
the process that started it.
"""

import os
import sys
from pathlib import Path

from job_wrapper.errors import Refusal
from job_wrapper.wrapper.plan import Plan
from job_wrapper.wrapper.process.signals import Signals


def main(source: str) -> int:
    signals = Signals()
    # This import is slow, so it waits until a cancel is handled.
    from job_wrapper.wrapper import job

    tied = source == "-"
    plan = Plan.from_json(sys.stdin.buffer.readline() if tied else Path(source).read_bytes())
    try:
        if plan.working_dir:
            enter(plan.working_dir)
        return job.run(plan, signals, lifeline=sys.stdin.fileno() if tied else None)
    except Refusal as refusal:
        print(f"job-wrapper: {refusal}", file=sys.stderr, flush=True)
        return refusal.exit_code


def enter(folder: str) -> None:
    try:
        os.chdir(folder)
    except OSError as error:
        raise Refusal(f"cannot enter the working directory {folder}: {error.strerror}") from None
    os.environ["PWD"] = os.getcwd()


if __name__ == "__main__":
    os._exit(main(sys.argv[1]))
