"""Which jobs a retry takes for its own. The contract suite has it find them on each platform."""

import os
from typing import ClassVar

import pytest

from job_wrapper.backends import Backend, CredentialsRefused, Fault, JobState, JobStatus, registry
from job_wrapper.errors import Refusal
from job_wrapper.record.home import new_run_id
from job_wrapper.record.summary import Outcome, Summary
from job_wrapper.runner import ci_step, poll, session
from job_wrapper.runner.request import RunRequest, Settings
from job_wrapper.runner.request import TestResult as Result
from job_wrapper.runner.retry import run_test
from job_wrapper.runner.session import Reporter, Session
from job_wrapper.runner.stages.requests import script_requests
from job_wrapper.suite import Test

BUILDKITE = {"BUILDKITE_BUILD_ID": "b", "BUILDKITE_STEP_ID": "s", "BUILDKITE_JOB_ID": "first"}
BUILDKITE_RETRY = BUILDKITE | {"BUILDKITE_RETRY_COUNT": "1", "BUILDKITE_JOB_ID": "second"}
GITHUB = {"GITHUB_RUN_ID": "7", "GITHUB_JOB": "bench", "GITHUB_RUN_ATTEMPT": "1"}
GITHUB_RETRY = GITHUB | {"GITHUB_RUN_ATTEMPT": "2"}
GITLAB = {"CI_PIPELINE_ID": "7", "CI_JOB_NAME": "bench: [gpu]", "CI_JOB_ID": "100"}
GITLAB_RETRY = GITLAB | {"CI_JOB_ID": "140"}
JENKINS = {"JENKINS_URL": "http://127.0.0.1:1", "BUILD_TAG": "jenkins-nightly-7"}
NAMED = {"JOB_WRAPPER_STEP": "gpu"}
STAGES = {"run": {}, "stages": [{"name": "a", "script": "true"}, {"name": "b", "script": "true"}]}


class Platform(Backend):
    """A job runs until it is stopped, or until one client has asked about it twice."""

    poll_seconds = 0
    tags: ClassVar = {}
    ends: ClassVar = {}
    errors: ClassVar = {}

    def __init__(self, address):
        super().__init__(address)
        self._polls, self._has_read = 0, False

    def _fail_if_due(self, method):
        error = self.errors.get(method)
        if isinstance(error, list):  # Each of these is raised only once.
            error = error.pop() if error else None
        if error:
            raise error

    def render(self, job):
        return {}

    def handle(self, job):
        return {"id": job.run_id}

    def submit(self, job, handle):
        self.tags[job.run_id] = job.tags
        return handle

    def status(self, handle):
        self._fail_if_due("status")
        if (polls := self._polls + 1) > 1:
            self.ends.setdefault(handle["id"], Outcome.SUCCESS)
        self._polls = polls
        return JobStatus(JobState.ENDED if handle["id"] in self.ends else JobState.RUNNING)

    def logs(self, handle):
        if self._has_read or not (outcome := self.ends.get(handle["id"])):
            return b""
        self._has_read = True
        summary = Summary(handle["id"], "sample", "2025-01-01T00:00:00Z", outcome=outcome)
        return f"{summary.to_line()}\n".encode()

    def cancel(self, handle):
        self._fail_if_due("cancel")
        self.ends.setdefault(handle["id"], Outcome.CANCELLED)

    def cleanup(self, handle):
        pass

    def live_jobs(self, handle, tag, value):
        self._fail_if_due("live_jobs")
        live = {key: tags for key, tags in self.tags.items() if key not in self.ends}
        return {key: tags for key, tags in live.items() if tags.get(tag) == value}


class Pipeline(Reporter):
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch, self.notes = folder, monkeypatch, []
        self._env = {"PATH": os.environ["PATH"], "JOB_WRAPPER_HOME": str(folder.parent / "home")}

    def note(self, run_id, text):
        self.notes.append(text)

    def _request(self, env, keys):
        self._monkeypatch.setattr(os, "environ", self._env | {"SIZE": "1"} | env)
        self._monkeypatch.setattr(ci_step, "_STARTED_AT", ci_step._STARTED_AT + 1)
        definition = {"name": "sample", "run": {"script": "true", "env": ["SIZE"]}, **keys}
        test = Test.from_definition(definition, self.folder / "release_tests.yaml")
        return RunRequest(test, Settings(backend="platform", retries=3))

    def leave_a_job(self, env, **keys):
        request, run_id = self._request(env, keys), new_run_id()
        request = script_requests(request)[-1] if request.test.stages else request
        Platform.tags[run_id] = ci_step.tags_for(
            request.job(Platform(None), run_id, request.origin())
        )
        return run_id

    def test(self, env, **keys):
        request = self._request(env, keys)
        run_test(request, result := Result.of(request.test), Session(self))
        return result

    def fate_of(self, run_id, env, **keys):
        result = self.test(env, **keys)
        assert result.passed, result.verdict
        if result.attempts[-1].run_id == run_id:
            assert list(Platform.tags) == [run_id]
            return "attached"
        return {Outcome.CANCELLED: "stopped", None: "left"}[Platform.ends.get(run_id)]


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    monkeypatch.setitem(registry._BUILT_IN, "platform", f"{__name__}:Platform")
    monkeypatch.setattr(session, "_RETRY_PAUSES", ())
    for name in ("tags", "ends", "errors"):
        monkeypatch.setattr(Platform, name, {})
    (folder := tmp_path / "work").mkdir()
    return Pipeline(folder, monkeypatch)


@pytest.mark.parametrize(
    ("first", "then", "fate"),
    [
        (BUILDKITE, BUILDKITE_RETRY, "attached"),
        (BUILDKITE, BUILDKITE, "left"),
        (BUILDKITE_RETRY, BUILDKITE_RETRY, "left"),
        (BUILDKITE, BUILDKITE_RETRY | {"BUILDKITE_BUILD_ID": "another"}, "left"),
        (BUILDKITE, BUILDKITE_RETRY | {"BUILDKITE_STEP_ID": "a repeated copy"}, "left"),
        (BUILDKITE, BUILDKITE_RETRY | {"BUILDKITE_PARALLEL_JOB": "1"}, "left"),
        (BUILDKITE, BUILDKITE_RETRY | {"BUILDKITE_LABEL": "another leg"}, "left"),
        (BUILDKITE, BUILDKITE_RETRY | {"SIZE": "2"}, "left"),
        (BUILDKITE | NAMED, BUILDKITE_RETRY | NAMED | {"SIZE": "2"}, "stopped"),
        (GITHUB, GITHUB_RETRY, "stopped"),
        (GITHUB_RETRY, GITHUB_RETRY, "left"),
        (GITHUB | NAMED, GITHUB_RETRY | NAMED, "attached"),
        (GITHUB | NAMED, GITHUB_RETRY | {"JOB_WRAPPER_STEP": "cpu"}, "left"),
        (GITLAB, GITLAB_RETRY, "attached"),
        (GITLAB, GITLAB_RETRY | {"CI_JOB_NAME": "bench: [cpu]"}, "left"),
        (JENKINS, JENKINS, "left"),
        (JENKINS | NAMED, JENKINS | NAMED, "attached"),
        ({}, {}, "left"),
    ],
)
def test_a_retry_takes_only_the_job_of_its_own_leg(pipeline, first, then, fate):
    assert pipeline.fate_of(pipeline.leave_a_job(first), then) == fate


@pytest.mark.parametrize(("gpu", "fate"), [("a100", "attached"), ("h100", "left")])
def test_the_agents_file_tells_legs_apart_whose_tests_are_alike(pipeline, tmp_path, gpu, fate):
    env = {"BUILDKITE_ENV_FILE": str(file := tmp_path / "job-env")}
    file.write_text('BUILDKITE_JOB_ID="first"\nGPU="a100"\nA="1"\n')
    lost = pipeline.leave_a_job(BUILDKITE | env)
    file.write_text(f'A="1"\nGPU="{gpu}"\nBUILDKITE_JOB_ID="second"\n')

    assert pipeline.fate_of(lost, BUILDKITE_RETRY | env) == fate


def test_jobs_of_legs_that_look_alike_are_named_and_left(pipeline):
    jobs = [pipeline.leave_a_job(BUILDKITE | {"BUILDKITE_JOB_ID": leg}) for leg in "ab"]

    assert pipeline.test(BUILDKITE_RETRY).passed

    assert not Platform.ends.keys() & jobs
    assert all(run_id in " ".join(pipeline.notes) for run_id in jobs)


def test_another_test_of_the_step_keeps_its_job_until_its_turn(pipeline):
    lost = pipeline.leave_a_job(BUILDKITE, name="other")
    assert pipeline.fate_of(lost, BUILDKITE_RETRY) == "left"
    assert pipeline.test(BUILDKITE_RETRY, name="other").attempts[-1].run_id == lost


def test_a_job_with_other_files_is_no_answer(pipeline):
    (pipeline.folder / "benchmark").write_text("built with one flag")
    lost = pipeline.leave_a_job(BUILDKITE)
    (pipeline.folder / "benchmark").write_text("built with another")

    assert pipeline.fate_of(lost, BUILDKITE_RETRY) == "stopped"


def test_a_later_stages_job_is_stopped_before_the_first_stage_runs_again(pipeline):
    lost = pipeline.leave_a_job(BUILDKITE, **STAGES)

    assert pipeline.fate_of(lost, BUILDKITE_RETRY, **STAGES) == "stopped"
    assert next(iter(Platform.ends)) == lost


def test_no_job_is_started_while_an_earlier_one_can_be_neither_seen_nor_stopped(pipeline):
    lost = pipeline.leave_a_job(GITHUB)
    Platform.errors["live_jobs"] = Fault("the API is down")
    unseen = pipeline.test(BUILDKITE_RETRY | {"BUILDKITE_MAX_RETRIES": "1"})

    refused = CredentialsRefused("expired", can_be_renewed=False)
    Platform.errors = {"status": refused, "cancel": refused}
    unstopped = pipeline.test(GITHUB_RETRY)

    assert (unseen.verdict.exit_code, unstopped.verdict.exit_code) == (19, 18)
    assert list(Platform.tags) == [lost]


def test_a_stop_that_fails_for_a_moment_is_sent_again(pipeline, monkeypatch):
    monkeypatch.setattr(session, "_RETRY_PAUSES", (0, 0))
    Platform.errors["cancel"] = [Fault("throttled")] * 2

    assert pipeline.fate_of(pipeline.leave_a_job(GITHUB), GITHUB_RETRY) == "stopped"


def test_a_job_that_may_not_be_stopped_is_waited_for_and_the_log_says_why(pipeline):
    lost = pipeline.leave_a_job(GITHUB)
    Platform.errors["cancel"] = Refusal("AccessDenied")

    assert pipeline.test(GITHUB_RETRY).passed

    assert next(iter(Platform.ends)) == lost
    assert "we wait for its end: AccessDenied" in " ".join(pipeline.notes)


def test_a_role_that_may_not_list_jobs_still_runs_them(pipeline):
    Platform.errors["live_jobs"] = Refusal("AccessDenied")

    assert pipeline.test(BUILDKITE_RETRY).passed
    assert "AccessDenied" in " ".join(pipeline.notes)


def test_the_wait_for_credentials_ends_once_the_job_must_be_over(pipeline, monkeypatch):
    monkeypatch.setattr(poll, "OUTAGE_SECONDS", 0)
    Platform.errors = dict.fromkeys(("status", "cancel"), CredentialsRefused("expired"))
    relay = poll.Relay("run", print)
    poller = poll.Poller(Platform(None), relay, Session(pipeline), pipeline.notes.append)

    status = poller.follow({"id": "run"}, start_timeout=0.05, time_limit=0.05)

    assert (status.state, poller.may_run_on) == (JobState.ENDED, True)


def test_the_last_lines_of_a_job_that_is_given_up_on_are_read(pipeline):
    relay = poll.Relay("run", print)
    poller = poll.Poller(Platform(None), relay, Session(pipeline), pipeline.notes.append)

    status = poller.follow({"id": "run"}, start_timeout=60, time_limit=-1)

    assert status.fault
    assert (relay.summary.outcome, poller.may_run_on) == (Outcome.CANCELLED, False)
