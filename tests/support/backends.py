"""What the contract suite needs of a back end, and a user who runs tests on one.

A back end joins with a module `support/target_NAME.py` that has

    @contextlib.contextmanager
    def start(folder):  # once a session; `folder` is empty
        ...
        yield MyTarget()

Its other tests get the same engine from the fixture `user_of("NAME")`, and carry
`pytest.mark.xdist_group("NAME")`. The jobs need bash, python3 and the programs of busybox, and
share no files with the tests.
"""

import contextlib
import json
import re

import psutil

from support.machine import wait_for

NAMES = ("local", "ray", "anyscale", "sagemaker", "kubernetes")


class Target:
    name: str
    flags = ()  # for `job-wrapper test`, besides --backend
    under = ()  # a command prefix that enters the engine's namespace
    # A URI for --upload that the jobs and the tests both reach. Half of the tests go without.
    upload = None

    def __init__(self):
        self.env = {}  # for every job-wrapper command
        self.keys = {}  # added to each test of a suite, such as {"kubernetes": {"image": ...}}

    def vanish(self, run_id):
        """End a running job so that it can say nothing more, as when its machine is lost."""
        raise NotImplementedError

    def live_jobs(self):
        """The names of the jobs that are waiting or running."""
        raise NotImplementedError


def kill_wrapper_of(run_id, ancestor):
    """SIGKILL a run's wrapper, reaper and workload at one stroke. `ancestor` is a pid."""
    for process in psutil.Process(ancestor).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if run_id in process.environ().get("TEST_OUTPUT_JSON", ""):
                shell = process  # parents come first
                break
    else:
        raise AssertionError(f"no workload of {run_id} is running")
    wrapper = shell.parent().parent()
    doomed = [shell.parent(), wrapper, *wrapper.children(recursive=True)]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                act(process)


class User:
    """A shell that is set up for one back end."""

    def __init__(self, shell, target):
        self.shell, self.target = shell, target

    def write_suite(self, script, keys=None, **run):
        """One test, named `sample`, with no retries. `run` adds to its `run` section."""
        run = {"script": script, "timeout": 100, "num_retries": 0, **run}
        test = {"name": "sample", "run": run, **self.target.keys, **(keys or {})}
        (self.shell.dir / "release_tests.yaml").write_text(json.dumps([test], ensure_ascii=False))

    def start(self, *arguments, env=None):
        variables = self.target.env | (env or {})
        return self.shell.start(*arguments, env=variables, under=self.target.under)

    def __call__(self, *arguments, env=None):
        return self.start(*arguments, env=env).finish(100)

    def start_test(self, *flags, env=None):
        target = self.target
        return self.start(
            "test", "sample", "--backend", target.name, *target.flags, *flags, env=env
        )

    def test(self, *flags, env=None):
        return self.start_test(*flags, env=env).finish(100)

    def record(self, run="last"):
        return self.shell.record(run, env=self.target.env, under=self.target.under)

    @property
    def folder(self):
        """Of the latest run."""
        return max((self.shell.home / "runs").iterdir())

    def wait_for_output(self, started, text):
        wait_for(lambda: started.poll() is not None or text in output_of(started.so_far()), 90)
        assert text in output_of(started.so_far()), output_of(started.so_far())


def endings(shell):
    """Each test's outcome, exit code and reason."""
    found = {}
    for folder in (shell.home / "runs").iterdir():
        summary = json.loads((folder / "output.json").read_text())
        verdict = json.loads((folder / "verdict.json").read_text())
        found[summary["name"]] = summary["outcome"], verdict["exit_code"], verdict["reason"]
    return found


def assert_endings(shell, expected):
    """`expected` has each test's outcome, its exit code and a pattern for the cause."""
    found = endings(shell)
    assert {name: end[:2] for name, end in found.items()} == {
        name: end[:2] for name, end in expected.items()
    }, found
    for name, (_, _, words) in expected.items():
        assert re.search(words, found[name][2]), found[name]


def output_of(finished):
    return finished.stdout + finished.stderr
