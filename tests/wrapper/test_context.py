"""context.json says where and on what a run happened."""

import json
import os
import platform
import subprocess

import psutil
import pytest

from job_wrapper.wrapper.context import find_cpu
from job_wrapper.wrapper.process.cgroup import cpu_quota
from support.machine import require_program


def context_of(shell, *arguments, **options):
    summary = shell.run(*arguments, **options).summary
    return json.loads((shell.folder(summary) / "context.json").read_text())


def test_it_describes_the_command_and_the_machine(shell):
    outside_git = {"GIT_CEILING_DIRECTORIES": shell.root}
    flags = ("--timeout", "2m", "--prepare-commands", "true")
    context = context_of(shell, "echo größe\nexit 1", *flags, env=outside_git)
    assert (context["command"], context["prepare_commands"]) == ("echo größe\nexit 1", ["true"])
    assert context["limits"]["timeout"] == 120
    assert (context["host"], context["python"]) == (platform.node(), platform.python_version())
    assert context["cpu"]["count"] == os.cpu_count()
    assert context["memory"]["total_bytes"] == psutil.virtual_memory().total
    assert (context["git_commit"], context["ci"]) == (None, None)


def test_it_names_the_commit_of_the_working_directory(shell):
    git = [require_program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in ("init -q", "commit -q --allow-empty -m first", "rev-parse HEAD"):
        head = subprocess.check_output([*git, *arguments.split()], cwd=shell.dir, env=shell.env)
    (shell.dir / "below").mkdir()
    assert context_of(shell, "true", cwd=shell.dir / "below")["git_commit"] == head.decode().strip()


@pytest.mark.parametrize(
    ("env", "wanted"),
    [
        (
            {"BUILDKITE_BUILD_URL": "https://ci.example/7", "BUILDKITE_BRANCH": ""},
            {"service": "buildkite", "url": "https://ci.example/7", "branch": None},
        ),
        (
            {"GITHUB_ACTIONS": "true", "GITHUB_RUN_ID": "7"},
            {"service": "github", "build": "7", "url": None},
        ),
    ],
)
def test_it_names_as_much_of_the_build_as_is_known(shell, env, wanted):
    assert wanted.items() <= context_of(shell, "true", env=env)["ci"].items()


def test_it_holds_no_secret(shell):
    context = context_of(shell, "API_TOKEN=made-up-token true db://me:made-up-word@host")
    assert context["command"] == "API_TOKEN=*** true db://me:***@host"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def test_a_run_may_use_only_the_cpus_of_its_affinity(shell):
    shell.run("true", under=[require_program("taskset"), "-c", str(min(os.sched_getaffinity(0)))])
    cpu = shell.record()["context"]["cpu"]
    assert (cpu["count"], cpu["usable"]) == (os.cpu_count(), min(1, cpu_quota() or 1))


@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 0.5),
        ("0::/on/the/host", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "150\n", "cpu/cpu.cfs_period_us": "100\n"}, 1.5),
    ],
)
def test_the_tightest_quota_above_us_counts(tmp_path, membership, files, wanted):
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)
    assert cpu_quota(tmp_path) == wanted


@pytest.mark.parametrize(
    ("part", "model"), [("0xd40", "ARM Neoverse-V1"), ("0xfff", "ARM implementer 0x41 part 0xfff")]
)
def test_an_arm_machine_has_a_model(tmp_path, part, model):
    core = f"processor\t: 0\nCPU implementer\t: 0x41\nCPU variant\t: 0x1\nCPU part\t: {part}\n\n"
    write(tmp_path, {"proc/cpuinfo": core * 4})
    assert find_cpu(tmp_path).model == model
