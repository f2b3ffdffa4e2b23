"""What the Kubernetes tests share."""

import json

from job_wrapper.backends import Job
from job_wrapper.record.home import new_run_id
from job_wrapper.suite import Test
from job_wrapper.wrapper.plan import Plan, Step
from support.machine import wait_for


def make_job(folder, script, section, variables=None):
    """For a test that drives a back end itself."""
    definition = {"name": "sample", "run": {"script": script}, "kubernetes": section}
    test, run_id = Test.from_definition(definition, folder / "release_tests.yaml"), new_run_id()
    plan = Plan("sample", Step(script, None), run_id=run_id, working_dir=str(folder))
    return Job(run_id, test, plan, variables or {}, 100)


def write_tests(shell, tests):
    """`tests` gives each name a script and a `kubernetes` section."""
    suite = [
        {
            "name": name,
            "backend": "kubernetes",
            "run": {"script": script, "num_retries": 0},
            "kubernetes": section,
        }
        for name, (script, section) in tests.items()
    ]
    (shell.dir / "release_tests.yaml").write_text(json.dumps(suite))


def pod_named(api, start, namespace="default"):
    """Waits for it, and returns its path."""
    path = f"/api/v1/namespaces/{namespace}/pods"

    def find():
        return [p for p in api.find(path) if p["metadata"]["name"].startswith(f"{start}-")]

    return f"{path}/{wait_for(find, 90)[0]['metadata']['name']}"
