"""A limit skips nothing that it cannot read, and judges a masked name as it was written."""

import json

import pytest

from job_wrapper.analysis.limits import Reported, check_limits, limits_on
from job_wrapper.masking.masker import Masker
from job_wrapper.record.case import Case
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Summary
from job_wrapper.runner.stages.numbers import StageNumbers
from job_wrapper.suite import Limit
from job_wrapper.wrapper.output.cases import LONGEST_LINE, MOST_CASES, CaseBook, CaseScanner
from support.reported import reported

GOOD = "Running case: a\nResult of case a: {'time': 1}\n"
PAD = "x" * LONGEST_LINE
STAGE = Case("s", "finished", elapsed_seconds=1.0)


def cases_of(output, result_patterns=(), masker=None, at_deadline=False):
    book = CaseBook((), result_patterns, masker)
    scanner, data = CaseScanner(book), output.encode()
    for start in range(0, len(data), 50_000):
        scanner.feed(data[start : start + 50_000])
    scanner.flush()
    book.close()
    return book.cases(1.0, at_deadline)


def broken(metric, cases, results=None, unmask=str):
    return broken_in(metric, reported(results, cases), unmask)


def broken_in(metric, numbers, unmask=str):
    violations = check_limits({metric: Limit(max=5)}, numbers, 0, unmask)
    return [each.message for each in violations]


UNREAD = {
    "never reported": ("Running case: b\n", "b started and never reported"),
    "long": (f"Result of case b: {{'time': 1, 'x': '{PAD}'}}\n", "over 64 KiB"),
    "unparsed": ("Result of case b: took 9 s\n", "b could not be read"),
    "on the next line": ("Result of case b:\n{'time': 9}\n", "b could not be read"),
    "endless name": (f"Result of case {'b' * 1500}: {{'time': 9}}\n", "could not be read"),
    "too many": ("Result of case b: {}\n" * MOST_CASES, "too many cases"),
    "too much": (f"Result of case b: {{'x': '{PAD[:60_000]}'}}\n" * 141, "8 MiB"),
}


@pytest.mark.parametrize("kind", UNREAD)
def test_what_cannot_be_read_breaks_only_the_limits_that_could_apply(kind):
    output, why = UNREAD[kind]
    cases = cases_of(GOOD + output)
    assert why in broken("*.time", cases)[0]
    assert broken("a.time", cases) == []

    tally = StageNumbers()
    tally.add(STAGE, reported(None, cases))
    tally.add(Case("other", "finished", elapsed_seconds=1.0), reported({"time": 1}))
    assert why in broken_in("s.*.time", tally.reported)[0]
    assert broken_in("other.*", tally.reported) == []


def test_a_glob_for_other_cases_is_unaffected():
    assert broken("a*.time", cases_of(GOOD + "Running case: b\n")) == []


def test_a_repeat_that_never_reported_breaks_an_exact_limit():
    assert broken("a.time", cases_of(GOOD + "Running case: a\n"))
    longer = "Running case: a\nResult of case a.v2: {'time': 1}\n"
    assert broken("a.v2.time", cases_of(longer)) == []


@pytest.mark.parametrize("kind", ["never reported", "long"])
def test_a_case_may_report_in_the_results_file(kind):
    assert broken("*.time", cases_of(GOOD + UNREAD[kind][0]), {"b": {"time": 2}}) == []


def test_only_the_case_that_our_deadline_cut_is_forgiven():
    assert broken("*.time", cases_of(GOOD + "Running case: b\n", at_deadline=True)) == []
    (message,) = broken("*.time", cases_of("Running case: b\nRunning case: c\n", at_deadline=True))
    assert "case b started" in message


def long_result_line(length):
    output = GOOD + f"RESULT b {{'time': 9, 'x': '{'x' * length}'}}\n"
    return cases_of(output, [r"RESULT (?P<name>\w+) (?P<metrics>\{.*\})"])


def test_a_long_line_of_a_users_pattern_is_not_skipped():
    [over] = check_limits({"*.time": Limit(max=5)}, reported(None, long_result_line(3000)), 0)
    assert (over.metric, over.value) == ("b.time", 9)
    assert "over 64 KiB" in broken("*.time", long_result_line(200_000))[0]


def test_a_dropped_pattern_breaks_a_glob():
    cases = cases_of(GOOD + "x" * 100 + "\n", ["(?P<name>(x+)+)y"])
    assert "was dropped" in broken("*.time", cases)[0]


@pytest.mark.parametrize("value", ["NaN", "null", '"slow"', '"nan"', "[1, null, 3]", "true", "{"])
def test_what_is_no_number_in_a_stage_breaks_a_limit(tmp_path, value):
    (tmp_path / "results.json").write_text(f'{{"a": {{"time": 1}}, "b": {{"time": {value}}}}}')
    tally = StageNumbers()
    tally.add(STAGE, Reported.of(RunRecord(RunFolder(tmp_path), Summary("id", "s", None))))
    tally.add(Case("other", "finished", elapsed_seconds=1.0), reported({"time": 1}))
    json.dumps([tally.results, tally.cases], default=vars, allow_nan=False)
    assert broken_in("*.time", tally.reported)


def test_a_limit_concerns_a_reused_stage_whose_case_never_reported():
    reused, limits = StageNumbers(), {"*.time": Limit(max=5), "other.time": Limit(max=5)}
    reused.add(STAGE, reported(None, cases_of("Running case: b\n")))
    assert list(limits_on(limits, reused.reported)) == ["*.time"]


def test_a_metric_that_is_declared_twice_is_judged_twice():
    listed = [{"perf_metric_name": "t", "perf_metric_value": value} for value in (9, 1)]
    assert broken("t", [], {"perf_metrics": listed})


MASKER = Masker(["customer_id", "order_date"])
TIMES = {"customer_id": 9, "order_date": 1, "by_order_date": 2, "plain": 3}
PATTERNS = ["*.time", "cust*", "order*.time", "*_id.time", "*date.*", "??stomer_id.time", "z*"]
NAMED = ["customer_id.time", "order_date.time", "by_order_date.time", "order_date.*", "plain.time"]


@pytest.fixture(params=["results", "declared", "cases"])
def masked(request):
    """The cases and the results as they come back."""
    if request.param == "cases":
        lines = (f"Result of case {name}: {{'time': {time}}}\n" for name, time in TIMES.items())
        return cases_of("".join(lines), masker=MASKER), None
    results = {name: {"time": time} for name, time in TIMES.items()}
    if request.param == "declared":
        items = [
            {"perf_metric_name": f"{n}.time", "perf_metric_value": t} for n, t in TIMES.items()
        ]
        results = {"perf_metrics": items}
    return [], json.loads(MASKER.mask_json(json.dumps(results).encode()))


def unmasked_verdict(metric):
    return bool(broken(metric, [], {name: {"time": time} for name, time in TIMES.items()}))


@pytest.mark.parametrize("metric", PATTERNS + NAMED)
def test_masking_changes_no_verdict(masked, metric):
    messages = broken(metric, *masked, MASKER.unmask_name)
    assert bool(messages) == unmasked_verdict(metric)
    assert "customer_id" not in json.dumps(masked, default=vars) + str(messages).replace(metric, "")


@pytest.mark.parametrize("metric", PATTERNS + NAMED)
def test_with_a_secret_that_only_the_cluster_knows_a_limit_fails_closed(masked, metric):
    assert broken(metric, *masked) or not unmasked_verdict(metric)


def test_a_limit_that_spells_out_such_a_secret_needs_no_masker(masked):
    assert broken("by_order_date.time", *masked) == []
    assert "a secret is masked in that name" in broken("cust*", *masked)[0]


def test_a_number_that_is_a_secret_fails_closed():
    results = json.loads(Masker(["0.123456"]).mask_json(b'{"time": 0.123456}'))
    assert "held a secret" in broken("time", [], results)[0]
