"""A run whose wrapper vanished is closed whatever state its files are in."""

import json

import pytest

from job_wrapper.record.folder import RunFolder
from job_wrapper.record.summary import Outcome
from job_wrapper.store.recovery import recover

OPEN = {"name": "open", "state": "running"}


@pytest.fixture
def path(shell):
    """The folder of a run that is under way, and has no wrapper."""
    summary = shell.run("true").summary
    path = shell.home / "runs" / summary["run_id"]
    (path / "output.json").unlink()
    (path / "running.json").write_text(json.dumps(summary | {"outcome": None}))
    return path


@pytest.mark.parametrize(
    ("name", "closed"), [("cases.json", "interrupted"), ("stages.json", "lost")]
)
@pytest.mark.parametrize("misshapen", [[{"name": "stateless"}], [7], [{"state": []}]])
def test_a_misshapen_row_does_not_keep_a_run_open(path, name, closed, misshapen):
    (path / name).write_text(json.dumps([*misshapen, OPEN]))

    assert recover(RunFolder(path)).outcome is Outcome.LOST
    assert json.loads((path / name).read_text()) == [OPEN | {"state": closed}]


def test_a_results_file_that_is_a_dead_link_does_not_keep_a_run_open(path):
    (path / "results.json").symlink_to(path / "gone with the container")
    assert recover(RunFolder(path)).outcome is Outcome.LOST
