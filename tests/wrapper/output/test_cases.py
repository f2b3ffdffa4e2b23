"""Cases are kept as a script prints them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from job_wrapper.record.case import NOT_KEPT
from job_wrapper.wrapper.output.cases import LONGEST_LINE, MOST_CASES, CaseBook, CaseScanner
from job_wrapper.wrapper.output.literals import parse_metrics
from support.machine import wait_for
from support.shell import python

A_FINISHED = [("a", "finished", {"time": 1.5})]
FORMS = {
    "literal": b"Running case: a\nResult of case a: {'time': 1.5}\n",
    "json": b'Running case: a\nResult of case a: {"time": 1.5}\n',
    "crlf": b"Running case: a\r\nResult of case a: {'time': 1.5}\r\n",
    "no last newline": b"Running case: a\nResult of case a: {'time': 1.5}",
    "after a bar": b"\r 5%|#|Running case: a\n\r99%|\xe2\x96\x88|Result of case a: {'time': 1.5}\n",
    "before a bar": b"Running case: a\r 5%\nResult of case a: {'time': 1.5}Read: 0%| |\n",
    "colours": b"\x1b[1mRunning case:\x1b[0m a\nResult of case \x1b[32ma\x1b[0m: {'time': 1.5}\n",
    "ray worker": b"\x1b[36m(run pid=7)\x1b[0m Running case: a\x1b[32m [repeated 2x across "
    b"cluster]\x1b[0m\n(run pid=7, ip=10.0.0.2) Result of case a: {'time': 1.5}\n",
    "buildkite group": b"+++ Running case: a\n+++ Result of case a: {'time': 1.5}\n",
    "set -x": b"+ echo 'Running case: a'\nRunning case: a\nResult of case a: {'time': 1.5}\n",
    "binary": b"\xff\x00Running case: a\n\xfe in case\nResult of case a: {'time': 1.5}\n",
}


def brief(cases):
    return [(case["name"], case["state"], case["metrics"]) for case in cases]


def scan(*chunks, book=None):
    book = book or CaseBook()
    scanner = CaseScanner(book)
    for chunk in chunks:
        scanner.feed(chunk)
    scanner.flush()
    return [case.as_json() for case in book.cases(ended_at=1.0)]


@pytest.mark.parametrize("form", FORMS)
def test_a_case_is_found_in_each_form(form):
    assert brief(scan(FORMS[form])) == A_FINISHED


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(sorted(FORMS)), max_size=5), st.booleans(), st.data())
def test_where_the_pipe_cuts_makes_no_difference(forms, own_patterns, data):
    text = b"\n".join(FORMS[form] for form in forms)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=30)))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    book = CaseBook(["never (?P<name>x)"] * own_patterns)
    assert brief(scan(*chunks, book=book)) == A_FINISHED * len(forms)
    assert book.close() == []


@pytest.mark.parametrize(
    ("printed", "metrics"),
    [
        ("{'a': -1, 'b': (1, 2), 'c': None}", {"a": -1, "b": [1, 2], "c": None}),
        ("{'a': nan, 'b': -inf}", {"a": None, "b": None}),
        ('{"a": NaN, "b": 1e999, "c": true}', {"a": None, "b": None, "c": True}),
        ("{'a': np.float64(1.5), 2: array([1])}", {"a": 1.5, "2": [1]}),
        ("{<Metric.RUNTIME: 'time'>: 2.0}", {"time": 2.0}),
        ("{'loss': tensor(0.5, grad_fn=<Mean>)}", {"loss": 0.5}),
        ("{'on': <Disk at 0x7f>, 'if': 'a<b>c'}", {"on": "<Disk at 0x7f>", "if": "a<b>c"}),
        ("{'a': exit(3)}", {"a": "exit(3)"}),
        ("{'a': ", None),
        ("[1, 2]", None),
        pytest.param("{'a': " * 5000 + "1" + "}" * 5000, None, id="deep"),
    ],
)
def test_metrics_are_read_and_never_run(printed, metrics):
    assert parse_metrics(printed) == metrics


def test_a_result_that_cannot_be_read_still_finishes_its_case():
    (case,) = scan(b"Running case: a\nResult of case a: 12 rows\n")
    assert (case["state"], case["metrics"], case["unparsed"]) == ("finished", {}, "12 rows")


def test_a_case_is_found_at_either_end_of_an_endless_line():
    filler = [b"#" * LONGEST_LINE] * 3
    cases = scan(*filler, b"Running case: a\nResult of case a: {'rows': '", *filler, b"'}\n")
    assert brief(cases) == [("a", "finished", {})]
    assert cases[0]["started_at"]


@pytest.mark.parametrize(
    ("results", "states"), [(1, ["interrupted", "finished"]), (2, ["finished", "finished"])]
)
def test_a_name_may_be_retried_or_run_side_by_side(results, states):
    cases = scan(b"Running case: a\n" * 2 + b"Result of case a: {}\n" * results)
    assert [case["state"] for case in cases] == states


def test_a_result_read_before_its_start_on_the_other_stream_is_one_case():
    book = CaseBook()
    CaseScanner(book).feed(b"Result of case a: {'time': 1.5}\n")
    assert brief(scan(b"Running case: a\n", book=book)) == A_FINISHED


def test_a_timeout_keeps_the_finished_cases_and_names_the_interrupted_one(shell):
    (shell.dir / "replay").write_bytes(FORMS["after a bar"] + b"Running case: slow\n")
    summary = shell.run("cat replay; sleep 60", "--timeout", "2").summary
    cases = shell.record()["cases"]
    assert brief(cases) == [*A_FINISHED, ("slow", "interrupted", {})]
    assert 0 < cases[1]["elapsed_seconds"] <= summary["total_time_taken"]
    assert [case["name"] for case in cases if case.get("cut_by_deadline")] == ["slow"]
    assert "at least" in shell("show", "last").stdout


def test_the_command_and_its_trace_are_not_cases(shell):
    script = """echo 'Running case: a' >&2; bash -xc "echo 'Result of case a: {}' >&2" """
    assert "+ echo 'Running case: a'" in shell.run(script).stderr
    assert brief(shell.record()["cases"]) == [("a", "finished", {})]


def test_a_case_is_on_disk_while_the_run_goes_on(shell):
    (shell.dir / "replay").write_bytes(FORMS["literal"])
    run = shell.start("run", "cat replay; until [ -e go ]; do sleep 0.05; done")

    def saved():
        return [brief(json.loads(p.read_bytes())) for p in shell.home.glob("runs/*/cases.json")]

    wait_for(lambda: saved() == [A_FINISHED])
    (shell.dir / "go").touch()
    assert run.finish().code == 0


def test_a_users_patterns_add_to_the_built_in_ones(shell):
    lines = "=== RUN größe\n--- PASS: größe (0.25s, 7 rows)\n=== RUN last\n"
    (shell.dir / "replay").write_bytes(FORMS["json"] + lines.encode())
    shell.run(
        "cat replay",
        *("--case-start", r"^=== RUN (?P<name>\S+)"),
        *("--case-result", r"(?P<verdict>PASS): (?P<name>\S+) \((?P<time>\S+)s, (?P<rows>\d+)"),
    )
    assert brief(shell.record()["cases"]) == [
        *A_FINISHED,
        ("größe", "finished", {"verdict": "PASS", "time": 0.25, "rows": 7}),
        ("last", "interrupted", {}),
    ]


def test_too_many_cases_are_cut_off_with_a_warning(shell):
    shell.run(python(f"for n in range({MOST_CASES + 5}): print(f'Result of case {{n}}: {{{{}}}}')"))
    record = shell.record()
    assert [case["name"] for case in record["cases"]] == [*map(str, range(MOST_CASES)), NOT_KEPT]
    assert "(not kept)" in shell("show", "last").stdout
    assert record["cases"][-1]["stands_for_more"]
    assert record["warnings"] == [record["cases"][-1]["unparsed"]]
