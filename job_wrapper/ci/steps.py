"""Building a Buildkite step for each test: its commands, retries, timeout and concurrency group."""

import hashlib
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from job_wrapper.ci.uploads import MOST_JOBS, Pipeline, Step, escape, split_into_uploads
from job_wrapper.errors import Refusal, Warn
from job_wrapper.record.verdict import Code
from job_wrapper.runner.request import Settings
from job_wrapper.runner.stages.services import TEARDOWN_SECONDS
from job_wrapper.suite import Suite, Test, cluster_size, render_compute, select
from job_wrapper.suite.faults import BAD_SELECTION, quoted
from job_wrapper.suite.schema.stage import Stage
from job_wrapper.suite.schema.test import first_by_name, repository_root
from job_wrapper.suite.selection import as_argument
from job_wrapper.suite.stage_tests import stage_test, triggered_test
from job_wrapper.wrapper.plan import Plan

_AGENT_LOST, _AGENT_STOPPED = -1, 255
# A step also needs time for its checkout, plugins and template, and to fetch a remote job's record.
_SPARE_SECONDS = 900
_RELEASE_MINUTES = 30
# These keys of a template would let the release's step start early, not run, or fail unseen.
_ONLY_FOR_TESTS = (
    *("depends_on", "allow_dependency_failure", "cancel_on_build_failing", "soft_fail"),
    *("parallelism", "concurrency", "concurrency_group", "concurrency_method"),
)

# Results go in the checkout, the one folder that a step's container shares with its agent.
_RESULTS = "job-wrapper-results"
# `runs/**/*` would match the named pipe that a killed run leaves, and reading that never ends.
_ARTIFACT_PATHS = tuple(
    f"{_RESULTS}/{files}"
    for files in ("junit.xml", "runs/*/*.json", "runs/*/*.txt", "runs/*/*/**/*")
)

# Each row is a cluster's least size, its concurrency group, and how many may run at once. The names
# and limits are Ray's. Buildkite shares a group across an organization, so pipelines from both
# generators draw on one quota.
_BY_GPUS = ((9, "large-gpu", 4), (1, "small-gpu", 8))
_BY_GPUS_ON_GCE = ((8, "gpu-gce", 4), (4, "gpu-gce", 8), (2, "gpu-gce", 16), (1, "gpu-gce", 32))
_BY_CPUS = (
    (1025, "enormous", 1),
    (513, "large", 8),
    (129, "medium", 6),
    (33, "small", 16),
    (9, "tiny", 32),
    (0, "minuscule", 128),
)
_CPUS_IF_UNKNOWN = 33


@dataclass(frozen=True)
class StepOptions:
    """What the command line says of every step. None leaves it to the template or the test."""

    template: Step = field(default_factory=dict)
    backend: str | None = None
    address: str | None = None
    upload: str | None = None
    require_upload: bool = False
    image: str | None = None
    retries: int | None = None
    most_retries: int | None = None
    run_per_test: int = 1
    priority: int | None = None
    queue: str | None = None
    limit_concurrency: bool = True
    release: Sequence[str] | None = None  # the arguments of a `release` that ends the pipeline


def build_uploads(
    suite: Suite, tests: Sequence[Test], options: StepOptions, warn: Warn
) -> list[Pipeline]:
    passed_on = {name: vars(options)[name] for name in ("backend", "address", "upload", "image")}
    flags = _suite_flags(suite)
    flags += (f"--{name}={value}" for name, value in passed_on.items() if value)
    flags += ["--require-upload"] if options.require_upload else []
    by_name = first_by_name(suite.tests)
    if sum(max(test.repeated_run, options.run_per_test) for test in tests) > MOST_JOBS:
        message = f"a build cannot take more than {MOST_JOBS:,} jobs; select fewer tests"
        raise Refusal(message, BAD_SELECTION)
    groups: dict[str, list[Step]] = {}
    taken: set[str] = set()
    for test in tests:
        name = _selector(test, by_name[test.name], suite)
        if name is None or name in taken:
            warn(f"{test.source}: {quoted(test.name)} gets no step until it has a name of its own")
            continue
        taken.add(name)
        step = _step(test, [name, *flags], options, warn)
        runs = max(test.repeated_run, options.run_per_test)
        groups.setdefault(test.group or "Ungrouped", []).extend(
            {"label": _label(test, run, runs), "key": _key(test, run, options), **step}
            for run in range(1, runs + 1)
        )
    if not groups:
        raise Refusal("none of the selected tests can have a step", BAD_SELECTION)
    if options.release is None:
        return split_into_uploads(groups)
    arguments = [*options.release, *_suite_flags(suite), f"--upload={options.upload}"]
    wait = {"wait": None, "continue_on_failure": True}
    return split_into_uploads(groups, [wait, _release_step(arguments, options)])


def _release_step(arguments: list[str], options: StepOptions) -> Step:
    step = {key: value for key, value in options.template.items() if key not in _ONLY_FOR_TESTS}
    step["commands"] = _commands(f"release {_words(arguments)}", step.get("commands", []))
    key = f"release-{hashlib.sha256(repr(arguments).encode()).hexdigest()[:12]}"
    first = {"label": "Can this commit ship?", "key": key, "timeout_in_minutes": _RELEASE_MINUTES}
    return first | step | _placement(options)


def _step(test: Test, arguments: list[str], options: StepOptions, warn: Warn) -> Step:
    template = options.template
    retries = test.run.num_retries if options.retries is None else options.retries
    if options.most_retries is not None:
        retries = min(retries, options.most_retries)
    arguments = [*arguments, f"--retries={retries}", *(["--smoke-test"] if test.is_smoke else [])]

    step: Step = {}
    if minutes := _timeout_in_minutes(test):
        step["timeout_in_minutes"] = minutes
    if options.limit_concurrency:
        step |= _concurrency(test, warn) if "concurrency" not in template else {}
        step |= template
    else:
        step |= {key: value for key, value in template.items() if "concurrency" not in key}
    command = f'test {_words(arguments)} --junit "$JOB_WRAPPER_HOME/junit.xml"'
    step["commands"] = _commands(command, template.get("commands", []))
    step["artifact_paths"] = [*_ARTIFACT_PATHS, *template.get("artifact_paths", [])]
    if retries:
        # Buildkite counts retries for each rule, so all causes share one rule. A job that it timed
        # out may exit like a lost agent, and would only time out again. The first match applies.
        # The first rule needs its `exit_status`, because the default of "*" covers only 1 to 255.
        causes = [int(Code.RETRY_DUE), _AGENT_LOST, _AGENT_STOPPED]
        timed_out = {"exit_status": causes[1:], "signal_reason": "cancel", "limit": 0}
        automatic = [timed_out, {"exit_status": causes, "limit": retries}]
        step["retry"] = template.get("retry", {}) | {"automatic": automatic}
    if not test.stable:
        step["soft_fail"] = True
    return step | _placement(options)


def _placement(options: StepOptions) -> Step:
    step: Step = {}
    if options.priority is not None:
        step["priority"] = options.priority
    if options.queue:
        step["agents"] = options.template.get("agents", {}) | {"queue": escape(options.queue)}
    return step


def _label(test: Test, run: int, runs: int) -> str:
    parts = [
        "" if test.stable else "[unstable]",
        test.name,
        "[smoke test]" if test.is_smoke else "",
        f"({run}/{runs})" if runs > 1 else "",
    ]
    return escape(" ".join(filter(None, parts)))


def _key(test: Test, run: int, options: StepOptions) -> str:
    """A key is stable across builds, and differs between a test's forms and back ends."""
    identity = repr((test.name, test.is_smoke, options.backend, options.address))
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", test.name)[:70]
    return f"test-{readable}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}-{run}"


def _timeout_in_minutes(test: Test) -> int | None:
    """Buildkite's timeout must fire after ours, or the run would have no true verdict."""
    seconds = _longest_run(test)
    return None if math.isinf(seconds) else math.ceil((seconds + _SPARE_SECONDS) / 60)


def _longest_run(test: Test) -> float:
    if test.stages:
        return sum(_longest_stage(test, stage) for stage in test.stages) + Settings.upload_timeout
    run = test.run
    if not run.timeout:
        return math.inf
    stopping = Plan.grace if run.grace is None else run.grace
    seconds = Settings.start_timeout + run.timeout + stopping
    seconds += 2 * Settings.upload_timeout  # the run's files, and then its verdict
    if run.wait_for_nodes:
        seconds += run.wait_for_nodes.timeout
    if run.prepare:
        seconds += run.prepare_timeout or run.timeout
    return seconds


def _longest_stage(test: Test, stage: Stage) -> float:
    if stage.service:
        return Settings.start_timeout + stage.service.ready_timeout + TEARDOWN_SECONDS
    if not stage.trigger:
        return _longest_run(stage_test(test, stage))
    child = triggered_test(test, stage.trigger)
    return 0 if stage.wait is False else _longest_run(child) * (1 + child.run.num_retries)


def _concurrency(test: Test, warn: Warn) -> Step:
    if not (test.cluster and test.cluster.cluster_compute):
        return {}
    try:
        compute = render_compute(test, os.environ)
    except Refusal as refusal:
        warn(f"{refusal}; the size of {quoted(test.name)} is unknown")
        compute = {}
    group, limit = concurrency_group(compute, on_gce=test.env == "gce")
    return {"concurrency_group": group, "concurrency": limit}


def _commands(command: str, setup: Sequence[str]) -> list[str]:
    """`setup` is the template's commands. They are not escaped, since they may use variables."""
    return [
        # An agent keeps its checkout from job to job.
        f"rm -rf {_RESULTS}",
        escape(f'export JOB_WRAPPER_HOME="$PWD/{_RESULTS}"'),
        *setup,
        # With exec, a cancel's signal comes to us and not to a shell that waits for us.
        escape(f"exec job-wrapper {command}"),
    ]


def _suite_flags(suite: Suite) -> list[str]:
    """A step starts in its own agent's checkout, wherever the generator was run."""
    root = repository_root(Path.cwd()) or Path.cwd()
    # The working directory has its links resolved, and a path that the user gave may not.
    paths = (Path(os.path.realpath(file.parent), file.name) for file in suite.files)
    return [
        f"--suite={path.relative_to(root) if path.is_relative_to(root) else path}" for path in paths
    ]


def _selector(test: Test, first: Test, suite: Suite) -> str | None:
    """Return the argument that selects only this test, if any. Its name means `first`."""
    if test.is_smoke and first.smoke_test is not None:
        first = first.smoke()
    if test != first:
        return None
    if (pattern := as_argument(test.name)) == test.name:
        return pattern
    try:
        return pattern if select(suite.tests, [pattern], smoke=test.is_smoke) == [test] else None
    except Refusal:
        return None


def _words(arguments: Sequence[str]) -> str:
    """Quote for the shell. An upload cannot keep a backslash before a `$`, so quotes part them."""
    return shlex.join(arguments).replace("\\$", "\\''$")


def concurrency_group(compute: Mapping[str, Any], *, on_gce: bool) -> tuple[str, int]:
    size = cluster_size(compute)
    if size.gpus and _has_b200(compute):
        return "b200", 1
    if size.gpus:
        return _first_that_fits(_BY_GPUS_ON_GCE if on_gce else _BY_GPUS, size.gpus)
    group, limit = _first_that_fits(_BY_CPUS, size.cpus or _CPUS_IF_UNKNOWN)
    return f"{group}-gce" if on_gce else group, limit


def _first_that_fits(groups: tuple[tuple[int, str, int], ...], size: int) -> tuple[str, int]:
    return next((group, limit) for least, group, limit in groups if size >= least)


def _has_b200(section: object) -> bool:
    if isinstance(section, Mapping):
        return "b200" in str(section.get("instance_type")) or _has_b200([*section.values()])
    return isinstance(section, list) and any(map(_has_b200, section))
