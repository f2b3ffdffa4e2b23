"""job-wrapper logs"""

import sys
import time

from job_wrapper.cli.arguments import RUN_HELP, Parser
from job_wrapper.errors import Refusal
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.log import LogReader
from job_wrapper.store.local import find_local, open_run
from job_wrapper.store.remote import Parts, is_uri


def main(arguments: list[str]) -> int:
    parser = Parser("logs", "logs last | less -R", "logs last --follow")
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    options = parser.parse_args(arguments)
    if options.follow and is_uri(options.run):
        raise Refusal("--follow works only for a run on this machine")

    if is_uri(options.run):
        with open_run(options.run, Parts.LOG) as record:
            _print_log(record.folder, follow=False)
    else:
        _print_log(find_local(options.run), options.follow)
    return 0


def _print_log(folder: RunFolder, follow: bool) -> None:
    if folder.is_finished and not folder.log_path.exists():
        raise Refusal("that run's record has no log")
    reader = LogReader(folder)
    while True:
        is_last_look = not (follow and _is_under_way(folder))
        sys.stdout.buffer.writelines(reader.read())
        sys.stdout.buffer.flush()
        if is_last_look:
            return
        time.sleep(0.1)


def _is_under_way(folder: RunFolder) -> bool:
    """Ask the lock and not the summary: the log of a damaged record is still worth reading."""
    if not folder.is_under_way:
        return False
    with folder.claimed_if_free() as abandoned:
        return not abandoned
