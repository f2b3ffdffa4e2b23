"""Which code a run is of: its commit, branch and pull request, from the CI service or from git."""

import contextlib
import json
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from job_wrapper.record.context import Build, Origin

Env = Mapping[str, str]

_TAGS = "refs/tags/"
_GIT_SECONDS = 2
# A release counts a suite's test unless it is known to be dirty, so that is worth a longer wait.
_STATUS_SECONDS_OF_A_TEST = 120

# For each CI service: the variable that gives it away, and our fields in terms of its variables.
_CI_SERVICES = {
    "buildkite": (
        "BUILDKITE",
        {
            "build": "{BUILDKITE_BUILD_NUMBER}",
            "url": "{BUILDKITE_BUILD_URL}",
            "job": "{BUILDKITE_JOB_ID}",
            "pipeline": "{BUILDKITE_PIPELINE_SLUG}",
            "branch": "{BUILDKITE_BRANCH}",
            "commit": "{BUILDKITE_COMMIT}",
        },
    ),
    "github": (
        "GITHUB_ACTIONS",
        {
            "build": "{GITHUB_RUN_ID}",
            "url": "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}",
            "job": "{GITHUB_JOB}",
            "pipeline": "{GITHUB_WORKFLOW}",
            "branch": "{GITHUB_REF_NAME}",
            "commit": "{GITHUB_SHA}",
            "attempt": "{GITHUB_RUN_ATTEMPT}",
        },
    ),
    "gitlab": (
        "GITLAB_CI",
        {
            "build": "{CI_PIPELINE_ID}",
            "url": "{CI_JOB_URL}",
            "job": "{CI_JOB_ID}",
            "pipeline": "{CI_PROJECT_PATH}",
            "branch": "{CI_COMMIT_REF_NAME}",
            "commit": "{CI_COMMIT_SHA}",
        },
    ),
    "jenkins": (
        "JENKINS_URL",
        {
            "build": "{BUILD_NUMBER}",
            "url": "{BUILD_URL}",
            "job": "{BUILD_TAG}",
            "pipeline": "{JOB_NAME}",
            "branch": "{GIT_BRANCH}",
            "commit": "{GIT_COMMIT}",
        },
    ),
}


class _Ref(NamedTuple):
    """What a CI service says that it builds. Empty text is as good as none."""

    branch: str | None = None
    tag: str | None = None
    pull_request: str | None = None
    base: str | None = None
    default: str | None = None
    fork: str | None = None  # The owner of the repository that the pull request comes from.

    @property
    def name(self) -> str | None:
        """Neither a tag nor a fork's `main` may pass for one of the repository's own branches."""
        if not self.pull_request:
            return _TAGS + self.tag if self.tag else self.branch
        if self.fork and self.branch and ":" not in self.branch:
            return f"{self.fork}:{self.branch}"
        is_own = self.branch and self.branch != (self.base or self.default)
        return self.branch if is_own else f"pull/{self.pull_request}"


def with_checkout(origin: Origin, folder: str, env: Env) -> Origin:
    """Fill in what is known here. An origin that the runner filled in on its machine stays."""
    if origin.git_commit or origin.ci or origin.branch:
        return origin
    build = ci_build(env)
    ref = _REF_OF[build.service](env) if build and build.service else _Ref()
    may_be_tracked = "GIT_DIR" in os.environ or _dot_git(Path(folder))
    seconds = _STATUS_SECONDS_OF_A_TEST if origin.test else _GIT_SECONDS
    commit, branch, is_dirty = (
        _git_status(folder, seconds) if may_be_tracked else (None, None, None)
    )
    return replace(
        origin,
        git_commit=commit,
        ci=build,
        branch=env.get("JOB_WRAPPER_BRANCH") or ref.name or branch,
        pull_request=ref.pull_request or None,
        base_branch=(ref.pull_request and ref.base) or None,
        default_branch=ref.default or (_default_branch(Path(folder)) if commit else None),
        is_dirty=is_dirty,
    )


def git_commit(folder: str) -> str | None:
    return (_git(folder, "rev-parse", "--verify", "--quiet", "HEAD") or "").strip() or None


def _git_status(folder: str, seconds: float) -> tuple[str | None, str | None, bool | None]:
    """The commit, the branch, and whether tracked files have changed, from one call."""
    # These keep git from writing to the checkout, and from starting a daemon that outlives us.
    passive = ("--no-optional-locks", "-c", "core.fsmonitor=false")
    only_tracked = ("--untracked-files=no", "--ignore-submodules=untracked", "--no-ahead-behind")
    words = *passive, "status", "--porcelain=v2", "--branch", *only_tracked
    status = _git(folder, *words, seconds=seconds)
    if status is None:  # The checkout is huge, or its disk is slow.
        named = (_git(folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD") or "").split()
        commit, branch = named if len(named) == 2 else (None, None)
        return commit, None if branch == "HEAD" else branch, None
    headers = dict(re.findall(r"^# branch\.(\w+) (.+)$", status, re.MULTILINE))
    if headers.get("oid", "(initial)") == "(initial)":
        return None, None, None
    branch = None if headers["head"] == "(detached)" else headers["head"]
    return headers["oid"], branch, bool(re.search("^[12u] ", status, re.MULTILINE))


def _git(folder: str, *arguments: str, seconds: float = _GIT_SECONDS) -> str | None:
    """What git prints, or None if it takes too long."""
    try:
        return subprocess.run(
            ["git", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        ).stdout
    except subprocess.TimeoutExpired:
        return None
    except OSError:
        return ""


def _dot_git(folder: Path) -> Path | None:
    here = Path(os.path.realpath(folder))
    return next(filter(os.path.exists, (each / ".git" for each in (here, *here.parents))), None)


def _default_branch(folder: Path) -> str | None:
    """Where origin/HEAD points. It is read from its file, which saves a second call of git."""
    if not (git := _dot_git(folder)):
        return None
    with contextlib.suppress(OSError, ValueError):
        if git.is_file():  # This is a linked worktree or a submodule.
            git = git.parent / git.read_text().removeprefix("gitdir:").strip()
        if (git / "commondir").exists():
            git /= (git / "commondir").read_text().strip()
        head = (git / "refs/remotes/origin/HEAD").read_text().strip()
        return head.partition("ref: refs/remotes/origin/")[2] or None
    return None


def ci_build(env: Env) -> Build | None:
    for service, (giveaway, templates) in _CI_SERVICES.items():
        build = {field: _fill(template, env) for field, template in templates.items()}
        # A container is often given the build's address and not the rest.
        if env.get(giveaway) or build["url"]:
            return Build(service, **build)
    return None


def _fill(template: str, env: Env) -> str | None:
    try:
        return template.format_map(env) or None
    except KeyError:
        return None


def _buildkite(env: Env) -> _Ref:
    number = env.get("BUILDKITE_PULL_REQUEST")
    return _Ref(
        branch=env.get("BUILDKITE_BRANCH"),
        tag=env.get("BUILDKITE_TAG"),
        pull_request=None if number == "false" else number,
        base=env.get("BUILDKITE_PULL_REQUEST_BASE_BRANCH"),
        default=env.get("BUILDKITE_PIPELINE_DEFAULT_BRANCH"),
        fork=_fork_owner(env.get("BUILDKITE_PULL_REQUEST_REPO"), env.get("BUILDKITE_REPO")),
    )


def _github(env: Env) -> _Ref:
    event: Any = None
    with contextlib.suppress(KeyError, OSError, ValueError):
        event = json.loads(Path(env["GITHUB_EVENT_PATH"]).read_bytes())

    def told(*keys: str) -> str | None:
        value = event
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return str(value) if isinstance(value, str | int) else None

    ref, name = env.get("GITHUB_REF", ""), env.get("GITHUB_REF_NAME", "")
    name = re.sub("^refs/(heads|tags)/", "", ref) or name
    merge = re.fullmatch(r"(?:refs/pull/)?(\d+)/(?:merge|head)", name)
    source = told("pull_request", "head", "repo", "full_name")
    return _Ref(
        # With `pull_request_target`, the ref is that of the base.
        branch=env.get("GITHUB_HEAD_REF") or told("pull_request", "head", "ref") or name,
        tag=name if ref.startswith(_TAGS) or env.get("GITHUB_REF_TYPE") == "tag" else None,
        pull_request=merge[1] if merge else told("pull_request", "number"),
        base=env.get("GITHUB_BASE_REF") or told("pull_request", "base", "ref"),
        default=told("repository", "default_branch"),
        fork=_fork_owner(source, env.get("GITHUB_REPOSITORY")),
    )


def _gitlab(env: Env) -> _Ref:
    def of_request(key: str) -> str | None:
        """An external pull request is one on GitHub, for a repository that GitLab mirrors."""
        return env.get(f"CI_MERGE_REQUEST_{key}") or env.get(f"CI_EXTERNAL_PULL_REQUEST_{key}")

    own = env.get("CI_COMMIT_BRANCH") or env.get("CI_COMMIT_REF_NAME")
    return _Ref(
        branch=of_request("SOURCE_BRANCH_NAME") or own,
        tag=env.get("CI_COMMIT_TAG"),
        pull_request=of_request("IID"),
        base=of_request("TARGET_BRANCH_NAME"),
        default=env.get("CI_DEFAULT_BRANCH"),
        fork=_fork_owner(of_request("SOURCE_PROJECT_PATH"), of_request("PROJECT_PATH")),
    )


def _jenkins(env: Env) -> _Ref:
    """A multibranch pipeline sets BRANCH_NAME and CHANGE_*, and any other job only GIT_BRANCH."""
    fetched = re.sub("^(refs/heads/|(refs/remotes/)?origin/)", "", env.get("GIT_BRANCH", ""))
    branch = env.get("CHANGE_BRANCH") or env.get("BRANCH_NAME") or fetched
    tag = re.fullmatch("(?:refs/)?tags/(.+)", fetched)
    return _Ref(
        branch=branch,
        tag=env.get("TAG_NAME") or (tag[1] if tag else None),
        pull_request=env.get("CHANGE_ID"),
        base=env.get("CHANGE_TARGET"),
        default=branch if env.get("BRANCH_IS_PRIMARY") == "true" else None,
        fork=env.get("CHANGE_FORK", "").partition("/")[0],
    )


def _fork_owner(source: str | None, target: str | None) -> str | None:
    """Each is OWNER/NAME or a URL. One repository may be written for HTTPS and for SSH."""
    theirs, ours = (
        re.split("[/:]", (each or "").rstrip("/").removesuffix(".git"))[-2:]
        for each in (source, target)
    )
    is_other = "/".join(theirs).lower() != "/".join(ours).lower()
    return theirs[0] if source and target and is_other else None


_REF_OF: dict[str, Callable[[Env], _Ref]] = {
    "buildkite": _buildkite,
    "github": _github,
    "gitlab": _gitlab,
    "jenkins": _jenkins,
}
