"""job-wrapper ingest"""

import argparse
import os

from job_wrapper.cli import arguments as types
from job_wrapper.cli.arguments import Parser
from job_wrapper.errors import Refusal
from job_wrapper.history import Index
from job_wrapper.history.importing.ingest import ingest
from job_wrapper.history.importing.sources import STANDARD_INPUT
from job_wrapper.record.text import printable
from job_wrapper.reporting.display import print_json, warn
from job_wrapper.store.remote import is_uri

_MOST_FAULTS_SHOWN = 50

_NOTES = """
A folder is searched for run folders, for .json, .jsonl, .ndjson, .log, .txt and .out
files, and with --label for .xml. They may be UTF-8 or UTF-16, and gzipped. A bad record is
reported with its file and line, the rest goes in, and the exit code is 1.

A results file's stem is its test. Its run is a pass, unless the file is cut off or lists
a failed test. Ray's summaries have no name, so give --name. Run folders are copied without
their artifacts. What a source does not say is null, and a source that says more about a
run updates it. Ray's summary and its log are one run if name, return code and times agree.

In a log, which may be the JSON of Buildkite's API, a run begins at `### Starting ###` or
after the run before it. Stamps and colours are skipped, and a time without a zone is UTC.
A run that is cut off, or whose summary a console has wrapped, is `lost`. Units are guessed
from the metrics' names. A log cannot tell apart stages, or tests that ran side by side:
ingest their folders or their store.

A .json file over 64 MiB unpacked, or a summary over 1 MiB, is refused. A file near that
limit can take gigabytes to read. A run keeps 10,000 cases, and 1 GiB of its log.
"""


def main(arguments: list[str]) -> int:
    parser = Parser(
        "ingest",
        "ingest s3://bucket/ci",
        "ingest --label 2.9.0 release_logs/2.9.0",
        "ingest --name tfrecords build-1041.log.gz",
        "ingest --rebuild",
        notes=_NOTES,
    )
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a store's prefix, a run folder, JSON-lines summaries, a tool's results, a log, "
        "a folder of any of these, or - for standard input",
    )
    add("--name", type=_line, help="the test's name, where the source has none")
    add("--label", type=_line, metavar="VERSION", help="what the runs measured; results need one")
    add("--rebuild", action="store_true", help="make the index anew from the run folders")
    parser.add_json_flag()
    options = parser.parse_intermixed_args(arguments)
    if not (options.sources or options.rebuild):
        parser.error("name a SOURCE, or give --rebuild")
    sources = [_checked(source) for source in options.sources]

    if options.rebuild:
        Index().clear()
    done = ingest(sources, options.name, options.label)
    for fault in done.faults[:_MOST_FAULTS_SHOWN]:
        warn(printable(fault))
    if options.json:
        counts = {key: getattr(done, key) for key in ("added", "updated", "known", "faults")}
        print_json(counts)
    elif sources:
        faults = f"; {len(done.faults)} fault(s)" if done.faults else ""
        print(f"Added {done.added} run(s), updated {done.updated}, knew {done.known}{faults}.")
    else:
        print(f"Rebuilt {Index().path}.")
    return 1 if done.faults else 0


def _checked(source: str) -> str:
    if is_uri(source):
        try:
            return str(types.prefix_uri(source)).removesuffix("/")
        except argparse.ArgumentTypeError as error:
            raise Refusal(str(error)) from None
    if source != STANDARD_INPUT and not os.path.exists(source):
        raise Refusal(f"there is no file or folder {source!r}")
    return source


@types.checked
def _line(text: str) -> str:
    if not (text.strip() and text.isprintable()):
        raise ValueError(f"{text!r} must be one line of text")
    return text
