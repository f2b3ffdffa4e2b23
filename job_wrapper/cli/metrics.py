"""job-wrapper metrics"""

import itertools
import json
import sys

from job_wrapper.cli import arguments as types
from job_wrapper.cli.arguments import RUN_HELP, Parser
from job_wrapper.errors import UNDELIVERED
from job_wrapper.record.home import run_folders
from job_wrapper.record.run import RunRecord
from job_wrapper.record.text import printable
from job_wrapper.reporting.display import print_table, warn
from job_wrapper.reporting.metrics import HEADERS, cells_of, rows_of, unjudged_hint
from job_wrapper.store.local import load_each, open_runs
from job_wrapper.store.remote import Transfers

_MOST_IN_A_TABLE = 2000

_NOTES = """
A store's runs come newest first, and are not kept here. The exit code is 75 if some could
not be fetched. A stage's numbers come twice: under TEST/STAGE, and under its test.

A tool's further numbers are named after its main metric:
  pytest-benchmark   .KEY for the numbers in extra_info
  Google Benchmark   .cpu_time, .bytes_per_second, .COUNTER
  hyperfine          .user, .system, .memory
  Go                 .B/op, .allocs/op, .MB/s (in B/s), .UNIT
  libtest, criterion .throughput
  JMH                .gc.alloc.rate.norm and the like
  BenchmarkDotNet    .allocated, .Gen0Collects
  fio                .bandwidth; .lat, .clat and .slat, each with .mean, .p50 and up

Go's names lose the core count, so that every machine has the same, unless -cpu lists
several. One name from two files or two runs of a program gives the samples of one metric,
and a limit must hold for each. A JUnit test that failed has no time. Of JSON that was cut
off, the whole entries are read. In a list of plain JSON, an entry is named by its name,
benchmark, metric, test, case, label or id, or else by its position.

These endings of a key give a unit: _ns _us _ms _s _seconds _minutes _hours; _bytes _kb _mb
_gb _kib _mib _gib; _per_s _per_ms qps. Keys such as mean and p99 take their unit and
direction from the key above them. Ray's perf_metric_type gives a direction too.

A run reads 1,000 results files and 256 MiB, or 1 MiB after a cancel or a kill, and none if
its machine is lost. It keeps 250,000 names, 1,001 samples a metric, 1,000,000 printed
results a stream of 4 KiB each, and 10,000 passing JUnit tests a file as cases.
"""


def main(arguments: list[str]) -> int:
    parser = Parser(
        "metrics", "metrics last", "metrics s3://bucket/ci --json >metrics.jsonl", notes=_NOTES
    )
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help=f"{RUN_HELP}; or a whole store's URI")
    add("--all", action="store_true", help="every run on this machine")
    add("--upload", type=types.prefix_uri, metavar="URI", help="every run in this store")
    add("--name", help="only the runs of this test")
    add("--branch", help="only the runs of this branch")
    parser.add_json_flag()
    options = parser.parse_intermixed_args(arguments)
    references = [*options.runs, *filter(None, [options.upload])]
    if not (references or options.all):
        parser.error("name a RUN, such as `last`, or a store, or give --all")

    transfers, seen = Transfers(), set[str]()
    local = load_each(run_folders(), warn) if options.all else ()
    for record in itertools.chain(open_runs(references, transfers), local):
        line = record.line()
        is_wanted = options.name in (None, line.name) and options.branch in (None, line.branch)
        if not is_wanted or record.run_id in seen:
            continue
        if options.json:
            sys.stdout.writelines(f"{json.dumps(row)}\n" for row in rows_of(record, line))
        else:
            _print(record, is_first=not seen)
        seen.add(record.run_id)
    for fault in transfers.faults:
        warn(printable(fault))
    return UNDELIVERED if transfers.is_partial else 0


def _print(record: RunRecord, *, is_first: bool) -> None:
    metrics, unusable = record.metrics, record.measured.unusable
    if not is_first:
        print()
    print(printable(f"{record.run_id}  {record.name}  {record.status}"))
    rows = [*map(cells_of, metrics[:_MOST_IN_A_TABLE])]
    rows += [(name, words, "", "") for name, words in unusable.items()][:_MOST_IN_A_TABLE]
    if rows:
        print_table(rows, *HEADERS)
    else:
        print("It has no metrics.")
    more = len(metrics) + len(unusable) - len(rows)
    notes = (
        f"And {more:,} more; --json prints every number." if more else None,
        unjudged_hint(record),
    )
    for note in filter(None, (*notes, *record.measured.gaps)):
        print(printable(note))
