import pytest

from job_wrapper.analysis.verdict import Circumstances, evaluate
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome, Summary
from job_wrapper.record.verdict import Code
from job_wrapper.suite import load_suite


@pytest.mark.parametrize("fault", ["the node was reclaimed", "the node was reclaimed."])
def test_the_platforms_fault_ends_the_reason_with_one_full_stop(tmp_path, fault):
    (path := tmp_path / "suite.yaml").write_text("- {name: t, run: {script: x}}")
    summary = Summary("id", "t", None, outcome=Outcome.LOST, reason="It vanished.")
    record, [test] = RunRecord(RunFolder(tmp_path), summary), load_suite([path]).tests
    verdict = evaluate(record, test, None, Circumstances(fault=fault))
    assert verdict.exit_code == Code.PLATFORM
    assert verdict.reason == "It vanished. Cause: the node was reclaimed."
