"""Which runs a run is judged on, and what closes a regression."""

import json
import shutil

import pytest

from job_wrapper import history
from job_wrapper.analysis.regressions import Baseline
from job_wrapper.analysis.runs import Run
from job_wrapper.analysis.verdict import evaluate
from job_wrapper.history.baselines import accept, baseline_of, open_regressions
from job_wrapper.history.notes import add_note
from job_wrapper.history.trends import trend_of
from job_wrapper.record.run import RunRecord
from job_wrapper.suite import Test as Definition

GATED = Definition.from_definition(
    {"name": "reads", "run": {"script": "true"}, "fail_on_regression": True}, "suite.yaml", False
)
PULL = {"branch": "feature", "pull_request": "7", "base_branch": "main"}
OTHER_CPU = {"cpu": {"model": "other", "count": 64}}
SMOKE = {"test": {"is_smoke": True}}
LOST_TIME = ("time", "regression", None)


@pytest.fixture
def nights(record):
    def run(seconds, count=6, code=0, **context):
        return [record(code, results={"time": seconds}, **context) for _ in range(count)]

    return run


@pytest.fixture
def gate(index, record):
    """The verdict on a run that has just ended. It leaves no trace."""

    def judge(results, **context):
        results = results if isinstance(results, dict) else {"time": results}
        ended = RunRecord(folder := record(None, results=results, cases=[], **context))
        index.refresh()
        verdict = evaluate(ended, GATED, baseline_of(index, Run.of(ended)))
        shutil.rmtree(folder.path)
        return verdict

    return judge


def steps(shell, *flags):
    found = shell("regressions", "--json", *flags).objects
    return [(each["verdict"], each["baseline"], each["value"]) for each in found]


def test_a_step_names_its_levels_its_first_run_and_its_commits(shell, nights):
    nights(10, git_commit="a" * 40)
    [first] = nights(30, 1, git_commit="b" * 40)
    assert steps(shell) == [("suspect", 10, 30)]
    nights(30, 250, git_commit="c" * 40)
    [step] = shell("regressions", "--json").objects
    assert (step["verdict"], step["baseline"], step["since"]) == ("regressed", 10, first.run_id)
    assert (step["last_good_commit"], step["first_bad_commit"]) == ("a" * 40, "b" * 40)
    assert f"{'a' * 12}..{'b' * 12}" in shell("regressions").stdout
    nights(90, 2)
    assert steps(shell) == [("regressed", 10, 30), ("regressed", 30, 90)]


@pytest.mark.parametrize(
    "other",
    [
        {"code": 40},
        {"backend": {"name": "ray"}},
        OTHER_CPU,
        {"gpu": {"model": "H100", "count": 1}},
        SMOKE,
        PULL,
        PULL | {"branch": "main"},
        {"branch": "old"},
        {"branch": "main", "default_branch": "develop"},
        {"is_dirty": True},
        {"invocation": "bisect-1"},
    ],
    ids=str,
)
def test_other_runs_neither_open_nor_close_a_regression(index, nights, gate, other):
    nights(10)
    nights(50, 8, **other)
    assert (gate(10).exit_code, gate(50).exit_code) == (0, 41)
    nights(50, 2)
    nights(10, 8, **other)
    index.refresh()
    assert [step.baseline for step in history.find_test(index, "reads").regressions][:1] == [10]


def test_many_smoke_runs_push_no_baseline_out(nights, gate):
    nights(10)
    nights(1, 120, **SMOKE)
    assert gate(20).exit_code == 41


def test_a_pull_request_follows_its_base_and_a_release_branch_does_not(nights, gate):
    nights(10)
    nights(10, 1, branch="releases/1")
    nights(10, 1, **PULL)
    assert [gate(20, **context).exit_code for context in (PULL, {"is_dirty": True})] == [41, 41]
    nights(4, 12)
    assert gate(10, **PULL).exit_code == 41
    assert gate(10, branch="releases/1").exit_code == 0
    assert gate(10, **PULL | {"branch": "fix", "base_branch": "releases/1"}).exit_code == 0


def test_a_branch_is_asked_for_by_name(shell, nights):
    nights(10, branch="main")
    nights(20, 2, 41, **PULL)
    assert steps(shell) == steps(shell, "--branch", "main") == []
    assert steps(shell, "--branch", "feature") == [("regressed", 10, 20)]
    [test] = shell("history", "--branch", "feature", "--json").objects
    assert (test["state"], test["run_count"]) == ("consistently_failing", 2)
    mistyped = shell("regressions", "--check", "--branch", "faeture")
    assert (mistyped.code, "feature" in mistyped.stderr) == (2, True)
    assert shell("accept", "reads", "--branch", "feature", "--reason", "meant").code == 0
    nights(20, 1, branch="main")
    assert (steps(shell, "--branch", "feature"), steps(shell)) == ([], [("suspect", 10, 20)])


def test_the_copies_of_a_build_are_one_run(shell, nights, gate):
    nights(10, 5, ci={"build": "1"})
    assert "1 of the 5" in gate(10).reason
    nights(10)
    nights(30, 5, ci={"build": "2"})
    assert steps(shell) == [("suspect", 10, 30)]
    assert gate(10, ci={"build": "2"}).exit_code == 0


def test_records_that_name_no_gpu_start_the_baseline_of_those_that_do(shell, nights, gate):
    newer = {"cpu": {"count": 8, "usable": 4}, "gpu": {"model": "H100", "count": 1}}
    nights(10, cpu={"count": 8})
    nights(20, 2, cpu={"count": 8})
    assert gate(20, **newer).exit_code == 41
    nights(10, 3, **newer)
    assert steps(shell) == []


@pytest.mark.parametrize(
    "command",
    [("accept", "reads", "--reason", "checksums"), ("history", "reads", "--reset-baseline")],
)
def test_accepting_arms_the_gate_at_the_new_level(shell, index, nights, gate, command):
    nights(10)
    nights(30, 1, 41, ci={"build": "9"})
    nights(1, 1, **SMOKE)
    assert gate(30).exit_code == 41
    [note] = shell(*command, "--json", env={"GITHUB_ACTOR": "on-call"}).objects
    assert (note["who"], note["steps"][0]["baseline"]) == ("on-call", 10)
    index.path.unlink()
    assert [gate(seconds).exit_code for seconds in (30, 300)] == [0, 41]
    assert gate(30, ci={"build": "9"}, attempt=2).exit_code == 0
    assert "on-call" in shell("history", "reads").stdout


def test_accepting_arms_a_gate_that_had_too_few_runs(shell, nights, gate):
    nights(10, 1)
    assert gate(100).exit_code == 0
    assert shell("accept", "reads", "--reason", "the first level").code == 0
    assert gate(100).exit_code == 41


def test_one_metric_is_accepted_alone(shell, record):
    for seconds in [10] * 6 + [30] * 2:
        record(results={"a": {"time": seconds}, "b": {"time": seconds}})
    assert "nearest is 'a.time'" in shell("accept", "reads", "--metric=a.tim", "--reason=x").stderr
    assert shell("accept", "reads", "--metric", "a.time", "--reason", " ").code == 2
    assert shell("accept", "reads", "--metric", "a.time", "--reason", "meant").code == 0
    assert [each["metric"] for each in shell("regressions", "--json").objects] == ["b.time"]
    assert "nothing is flagged" in shell("accept", "reads", "--metric=a.time", "--reason=x").stderr


def test_a_reset_of_an_earlier_release_still_holds(index, nights, gate):
    nights(10)
    [slow] = nights(30, 1, 41)
    position = Run.of(RunRecord(slow)).position
    reset = {"test": "reads", "metric": None, "run_id": slow.run_id, "position": position}
    (folder := index.state / "baseline-resets/reads").mkdir(parents=True)
    (folder / "1.json").write_text(json.dumps(reset | {"made_at": "2023-11-15T00:00:00.000Z"}))
    assert [gate(seconds).exit_code for seconds in (30, 300)] == [0, 41]


def test_an_acceptance_with_no_known_run_and_no_position_accepts_nothing(shell, index, nights):
    environment = Run.of(RunRecord(nights(10)[0])).environment
    note = {"run_id": "unknown", "environment": environment, "line": ""}
    add_note(index, "reads", "acceptance", note, None)
    nights(30, 2)
    assert steps(shell) == [("regressed", 10, 30)]


def test_what_was_open_at_a_run_is_not_changed_by_later_runs(shell, index, nights):
    good, slow = nights(10)[-1], nights(30, 3)[1]

    def open_at(folder):
        index.refresh()
        run = history.find_run(index, folder.run_id)
        return [step.verdict for step in open_regressions(index, run)]

    assert (open_at(good), open_at(slow)) == ([], ["regressed"])
    shell("accept", "reads", "--reason", "meant")
    assert open_at(slow) == []


def test_steps_that_have_lost_their_branch_clear_nothing_earlier(shell, index, nights):
    nights(10)
    slow = nights(30, 3)[1]
    shell("accept", "reads", "--reason", "meant")
    [path] = (index.state / "notes").rglob("*.json")
    note = json.loads(path.read_text())
    del note["line"]
    path.write_text(json.dumps(note))
    index.refresh()
    run = history.find_run(index, slow.run_id)
    assert [step.verdict for step in open_regressions(index, run)] == ["regressed"]


def test_an_improvement_becomes_the_baseline(shell, nights, gate):
    nights(10, 12)
    nights(5, 6)
    assert "improved from 10" in shell("regressions").stdout
    assert gate(10).exit_code == 41


def test_a_pruned_run_still_counts(shell, index, nights, gate):
    nights(10)
    nights(30, 2)
    assert len(list(index.runs_path.iterdir())) == 8
    assert shell("prune", "--keep", "0").code == 0
    assert list(index.runs_path.iterdir()) == []
    assert steps(shell) == [("regressed", 10, 30)]
    index.path.unlink()
    assert gate(30).exit_code == 41


def test_a_checkpoint_gives_what_a_replay_gives(shell, index, nights, tmp_path):
    late = nights(10, 8)[3:]
    for folder in late:
        shutil.move(folder.path, tmp_path)
    nights(11.5, 5)
    before = steps(shell)
    for folder in late:
        shutil.move(tmp_path / folder.run_id, folder.path)
    resumed = steps(shell)
    index.path.unlink()
    assert before != resumed == steps(shell) == [("regressed", 10, 11.5)]


@pytest.mark.parametrize(
    ("results", "words"),
    [({"time": "NaN", "tput": 5}, "not a number"), ({"tput": 5}, "time is missing")],
)
def test_a_metric_that_is_lost_fails_until_that_is_accepted(shell, record, gate, results, words):
    for _ in range(6):
        record(results={"time": 10, "tput": 5})
    for _ in range(3):
        verdict = gate(results)
        assert (verdict.exit_code, words in verdict.reason) == (41, True)
        assert [(v.metric, v.kind, v.value) for v in verdict.violations] == [LOST_TIME]
        record(41, results=results)
    assert shell("accept", "reads", "--reason", "renamed").code == 0
    assert gate(results).exit_code == 0


def test_a_gate_says_what_it_could_not_judge(record, gate):
    assert "too few earlier runs to judge time" in gate(10).reason
    nothing = gate({"widgets": 5})
    assert (nothing.exit_code, "nothing to judge" in nothing.reason) == (41, True)
    assert evaluate(RunRecord(record(None, results={"time": 1}, cases=[])), GATED).exit_code == 18


def test_a_metrics_threshold_and_samples_count(record, gate):
    def measured(value, **more):
        metric = {"name": "time", "value": value, "better": "lower"} | more
        return {"measurements": {"metrics": [metric]}}

    for _ in range(12):
        record(**measured(10))
    assert gate({}, **measured(12)).exit_code == 41
    assert gate({}, **measured(12, threshold=0.3)).exit_code == 0
    assert gate({}, **measured(12, samples=[4, 8, 12, 16, 20])).exit_code == 0


@pytest.mark.parametrize("harm", [slice(0, 100), slice(4096, None), slice(8192, 40_000)], ids=str)
def test_a_damaged_index_is_rebuilt_and_used(shell, index, nights, harm):
    nights(10)
    nights(30, 2)
    assert steps(shell)
    content = bytearray(index.path.read_bytes())
    content[harm] = b"\xff" * len(content[harm])
    index.path.write_bytes(content)
    assert shell("regressions", "--check").code == 41


def test_past_steps_say_how_each_ended(index, nights):
    nights(10)
    [slow, *_] = nights(30, 3)
    nights(10, 8)
    [accepted, _] = nights(20, 2)
    index.refresh()
    accept(index, history.list_runs(index, history.Filter("reads")).runs[0], None, "fine", None)
    nights(20)
    [fast, *_] = nights(5, 8)
    index.refresh()

    for _ in ("replayed", "resumed"):
        past = trend_of(index, "reads", environment=None, branch=None, last=1).past_steps
        assert [(s.ending, s.before, s.after, s.first.run_id) for s in past] == [
            ("improved", 20, 5, fast.run_id),
            ("accepted", 10, 20, accepted.run_id),
            ("mended", 10, 30, slow.run_id),
        ]


@pytest.mark.parametrize("last", [1, 19, 20, 21, 50])
def test_a_chart_replays_little_and_shows_the_same(index, nights, monkeypatch, last):
    nights(10, 70)
    nights(30, 30)
    index.refresh()
    [whole] = history.metric_series(index, "reads", "time", last=100)
    history.find_test(index, "reads")
    added, add = [], Baseline.add
    monkeypatch.setattr(Baseline, "add", lambda *given: added.append(add(*given)))

    [recent] = history.metric_series(index, "reads", "time", last=last)

    assert recent.points == whole.points[-last:]
    assert len(added) <= last + 20
