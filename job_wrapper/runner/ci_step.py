"""The CI step that runs us, and the tags by which a retry of that step finds its jobs."""

import contextlib
import hashlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from job_wrapper.backends import Job, kit
from job_wrapper.errors import Refusal
from job_wrapper.record.files import digest_of
from job_wrapper.wrapper.checkout import git_commit

STEP_TAG = "job-wrapper-step"
ATTEMPT_TAG = "job-wrapper-attempt"
CI_JOB_TAG = "job-wrapper-ci-job"
WORK_TAG = "job-wrapper-work"

# The user's name for what the CI service does not tell apart, such as the legs of a matrix.
_OWN_NAME = "JOB_WRAPPER_STEP"
# The legs of a Buildkite matrix may share the step's id, so all that one can vary is added.
_BUILDKITE_NAME = [
    "BUILDKITE_BUILD_ID",
    "BUILDKITE_STEP_ID",
    "BUILDKITE_PARALLEL_JOB",
    "BUILDKITE_LABEL",
    "BUILDKITE_COMMAND",
    "BUILDKITE_PLUGINS",
    "BUILDKITE_AGENT_META_DATA_QUEUE",
]
_GITHUB_NAME = ["GITHUB_SERVER_URL", "GITHUB_REPOSITORY", "GITHUB_RUN_ID", "GITHUB_JOB"]
_GITLAB_NAME = ["CI_SERVER_URL", "CI_PIPELINE_ID", "CI_JOB_NAME"]
_JENKINS_NAME = ["JENKINS_URL", "BUILD_TAG", "STAGE_NAME"]
# These differ between two attempts at one step, and say nothing of the work.
_OF_THE_ATTEMPT = ("BUILDKITE", "GITHUB_", "CI_")
_STARTED_AT = time.time_ns()


@dataclass(frozen=True)
class CiStep:
    name: list[str | None]  # It is the same for every attempt at the step in one build.
    attempt: int  # A later attempt has a higher number, and 0 is known to be the first.
    ci_job: str = ""  # This is the service's id for this attempt, if it has one.
    # Whether a job with this name and a lower attempt is sure to have lost its runner.
    may_stop: bool = True
    # Whether no other leg of the build could take that job for its own.
    may_attach: bool = True
    # Whether legs that differ only in their variables have the same name.
    hides_variables: bool = False


def number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def current_step() -> CiStep | None:
    def name(variables: list[str]) -> list[str | None]:
        return [env.get(variable) for variable in (*variables, _OWN_NAME)]

    env, is_named = os.environ, bool(os.environ.get(_OWN_NAME))
    if env.get("BUILDKITE_BUILD_ID") and env.get("BUILDKITE_STEP_ID"):
        variables = _step_variables()
        return CiStep(
            [*name(_BUILDKITE_NAME), variables],
            number_in("BUILDKITE_RETRY_COUNT") or 0,
            env.get("BUILDKITE_JOB_ID", ""),
            hides_variables=variables is None and not is_named,
        )
    if env.get("GITHUB_RUN_ID") and env.get("GITHUB_JOB"):
        # No variable names the leg of a matrix. But a workflow can be run again only once all of
        # its jobs are over, so whatever an earlier attempt has left belongs to nobody.
        attempt = (number_in("GITHUB_RUN_ATTEMPT") or 1) - 1
        return CiStep(name(_GITHUB_NAME), attempt, may_attach=is_named)
    if env.get("CI_PIPELINE_ID") and env.get("CI_JOB_NAME"):
        # GitLab puts the leg into the job's name, and gives a retry a new and higher id.
        return CiStep(name(_GITLAB_NAME), number_in("CI_JOB_ID") or 0)
    if env.get("JENKINS_URL") and env.get("BUILD_TAG"):
        # Jenkins counts no retries, and a parallel branch looks just like one.
        return CiStep(name(_JENKINS_NAME), _STARTED_AT, may_stop=is_named, may_attach=is_named)
    return None


def tags_for(job: Job) -> dict[str, str]:
    """Outside CI there are none. Each value is short and plain enough for any platform."""
    if not (step := current_step()):
        return {}
    origin = job.plan.origin
    assert origin.test
    definition = origin.test.definition
    plain, _secret = kit.split_variables(job)
    variables = {name: text for name, text in plain.items() if not name.startswith(_OF_THE_ATTEMPT)}
    identity = [step.name, job.test.name, job.test.is_smoke, origin.purpose, origin.stage]
    if step.hides_variables:
        # A stage's `run` and `inputs` gain what the stages before it made, such as a service's URL.
        settings = {key: value for key, value in definition.items() if key not in ("run", "inputs")}
        own = {name: text for name, text in variables.items() if not name.startswith("SERVICE_URL")}
        identity += [settings, own]
    tags = {
        STEP_TAG: _digest(identity),
        ATTEMPT_TAG: str(step.attempt),
        CI_JOB_TAG: _digest(step.ci_job),
    }
    # A job that is part of a staged run is never attached to, as that run has ended with its agent.
    if step.may_attach and not origin.is_part_of_another:
        with contextlib.suppress(Refusal, OSError):
            folder = job.test.folder
            sent = kit.list_working_dir(folder, inputs=job.test.inputs)
            files = {name: digest_of(path) for name, path in sent.items()}
            work = [definition, variables, origin.upload, git_commit(str(folder)), files]
            tags[WORK_TAG] = _digest(work)
    return tags


def _step_variables() -> str | None:
    """Return the step's own `env`, from the agent's file. A container does not see that file."""
    try:
        lines = Path(os.environ["BUILDKITE_ENV_FILE"]).read_text(errors="replace").splitlines()
    except (KeyError, OSError):
        return None
    return "\n".join(sorted(line for line in lines if not line.startswith("BUILDKITE")))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
