import json
from pathlib import Path

import pytest

from job_wrapper.record.context import Context, Cpu, Origin
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.run import RunRecord

STORED = sorted(Path(__file__).parents[1].glob("formats/*/state/runs/*/context.json"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parent.name)
def test_the_writer_and_the_reader_see_the_same_context(path):
    unchecked = Context.from_json(json.loads(path.read_text()))
    checked = RunRecord(RunFolder(path.parent)).context
    assert json.dumps(unchecked.as_json()) == json.dumps(checked.as_json())
    assert (unchecked.limits, unchecked.cpu) == (checked.limits, checked.cpu)


def test_keys_of_a_newer_version_are_passed_over():
    stored = {"attempt": 2, "cpu": {"count": 4, "sockets": 1}, "moon": "full"}
    assert Context.from_json(stored) == Context(attempt=2, cpu=Cpu(count=4))
    assert Origin.from_json(stored) == Origin(attempt=2)
