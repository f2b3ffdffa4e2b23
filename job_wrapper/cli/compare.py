"""job-wrapper compare"""

from collections.abc import Sequence
from dataclasses import asdict

from job_wrapper.analysis.comparison import Comparison, Difference, compare
from job_wrapper.cli.arguments import RUN_HELP, Parser
from job_wrapper.reporting.comparison import amounts, change_in, gap_in, one_line
from job_wrapper.reporting.display import plain, print_json, print_section, print_table
from job_wrapper.store.local import open_run


def main(arguments: list[str]) -> int:
    parser = Parser(
        "compare", "compare 20230413 last", "compare s3://bucket/ci/reads/RUN_ID last --json"
    )
    parser.add_argument("before", metavar="A", help=RUN_HELP)
    parser.add_argument("after", metavar="B", help="the run to measure against A")
    parser.add_json_flag()
    options = parser.parse_args(arguments)

    with open_run(options.before) as before, open_run(options.after) as after:
        comparison = compare(before, after)
    if options.json:
        print_json(asdict(comparison))
    else:
        _print(comparison)
    return 0


def _print(comparison: Comparison) -> None:
    sides = {"A": comparison.before, "B": comparison.after}
    print_table(
        (plain(side, "bold"), run.run_id, run.name, run.status, run.label or run.started_at)
        for side, run in sides.items()
    )
    print_section(map(_row, comparison.metrics), "METRIC", "A", "B", "B IS")
    print_section([(case.name, gap_in(case)) for case in comparison.cases], "CASE", "IN B")
    print_section(map(_row, comparison.resources), "RESOURCE", "A", "B", "B IS")
    changes = [(c.what, one_line(c.before), one_line(c.after)) for c in comparison.changes]
    print_section(changes, "CHANGED", "A", "B")


def _row(each: Difference) -> Sequence[object]:
    change = plain(change_in(each), "red" if each.is_worse else "")
    return each.name, *amounts(each), change
