"""The real SDK against a stand-in. Each command takes seconds to import it, so tests share them."""

import json
import signal
import subprocess
import sys

import pytest

from support.backends import assert_endings, output_of
from support.machine import wait_for
from support.target_anyscale import BAD_IMAGE, HOST, NO_CAPACITY, TOKEN

pytestmark = [pytest.mark.xdist_group("anyscale"), pytest.mark.timeout(240)]

LEGACY_COMPUTE = """
cloud_id: {{ env["ANYSCALE_CLOUD_ID"] }}
region: us-west-2
advanced_configurations_json: {TagSpecifications: [{Tags: [{Key: made, Value: 2025-01-31}]}]}
head_node_type: {name: head, instance_type: m5.xlarge}
worker_node_types:
  - {name: w, instance_type: g5.xlarge, min_workers: 2, max_workers: 3, use_spot: true,
     resources: {gpu: 1, custom_resources: {w: 1}}}
"""
CREATE = "/decorated_ha_jobs/create"
REPORT_CHANGES_TO_THE_ENVIRONMENT = """
import sys

def report(event, arguments):
    if event in ("os.putenv", "os.unsetenv"):
        print("changed", arguments[0].decode(), file=sys.stderr)

sys.addaudithook(report)
print("watching the environment", file=sys.stderr)
"""
BROKEN_SUBMITS = """
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock
from job_wrapper.backends.anyscale.api import job_config, may_have_made_a_job
from anyscale.job._private.job_sdk import PrivateJobSDK

config = job_config({"name": "sample", "entrypoint": "true", "max_retries": 0})
for step in ("client.get_project_id", "logger.info"):
    sdk = Mock(**{f"{step}.side_effect": BrokenPipeError})
    sdk.resolve_compute_config_and_cloud_id.return_value = "cpt_1", "cld_1"
    submit = ThreadPoolExecutor().submit(PrivateJobSDK.submit, sdk, config)
    assert isinstance(submit.exception(), BrokenPipeError)
    print(sdk.client.submit_job.called, may_have_made_a_job(submit))
"""


@pytest.fixture
def user(user_of):
    user = user_of("anyscale")
    yield user
    assert not user.target.control(release=True, forget_mishaps=True, token=TOKEN)["unmet"]
    wait_for(lambda: not user.target.live_jobs())


def write_tests(user, **tests):
    run = {"script": "echo begun; sleep 100", "timeout": 100, "num_retries": 0}
    suite = [{"name": name, "run": run, **user.target.keys, **tests[name]} for name in tests]
    (user.shell.dir / "release_tests.yaml").write_text(json.dumps(suite))
    return "test", *tests, "--backend", "anyscale"


def start_and_hold_the_last_request(user):
    user.write_suite("sleep 100")
    held = user.target.control(mishaps={CREATE: ["hold"]})["held"]
    started = user.start_test(env={"TMPDIR": user.shell.root})
    wait_for(lambda: user.target.control()["held"] > held, 90)
    return started


def test_a_ray_suites_test_becomes_one_job_through_outages(user):
    (user.shell.dir / "compute.yaml").write_text(LEGACY_COMPUTE)
    (user.shell.dir / ".gitignore").write_text("*.zip\n*.json\n")
    (user.shell.dir / "left-out.zip").touch()
    cluster = {
        "cluster_compute": "compute.yaml",
        "cloud_id": "cld_second",
        # A variable with a value would be built into an image. One that is copied is not.
        "byod": {"pip": ["rich"], "runtime_env": ["COLOUR"]},
    }
    section = {"image": "example/ray:1", "tags": {"team": "data"}}
    user.write_suite(
        """test ! -e left-out.zip -a $COLOUR = red && echo '{"n": 1}' > $TEST_OUTPUT_JSON""",
        {"cluster": cluster, "anyscale": section, "expect": {"n": {"min": 1}}},
    )
    mishaps = {
        "/bucket/.*zip": ["outage"],
        CREATE: ["lost answer"],
        "/production_jobs/": ["outage"],
        "/job_logs_download_v2/": ["late log"] * 3,
    }
    user.target.control(mishaps=mishaps)

    ran = user.test(env={"ANYSCALE_PROJECT": "prj_release", "COLOUR": "red"})

    assert ran.code == 0, output_of(ran)
    [job] = user.target.jobs_of(user.folder.name)
    assert f"{HOST}/jobs/{job['id']}" in output_of(ran)
    assert "Anyscale answered 503: Down for maintenance." in output_of(ran)
    assert "made-up-signature" not in output_of(ran)
    config, compute = job["config"], job["compute"]
    assert (job["project_id"], compute["cloud_id"]) == ("prj_release", "cld_second")
    assert job["tags"].items() >= {("team", "data"), ("job-wrapper-run", user.folder.name)}
    assert (config["build_id"], config["max_retries"]) == ("example/ray:1", 0)
    assert config["timeout_s"] > 100
    assert config["runtime_env"]["pip"] == ["rich"]
    assert compute["head_node_type"]["resources"].get("cpu") is None  # and not 0
    [workers] = compute["worker_node_types"]
    assert (workers["min_workers"], workers["max_workers"], workers["use_spot"]) == (2, 3, True)
    assert workers["resources"]["custom_resources"] == {"w": 1}


def test_aws_env_chooses_the_host_and_cloud_whose_store_is_kept_from_other_tests(user):
    (user.shell.dir / "aws.env").write_text(
        f'ANYSCALE_HOST={HOST}\nRELEASE_DEFAULT_CLOUD_ID="cld_own_store"\n'
    )
    (user.shell.root / "sitecustomize.py").write_text(REPORT_CHANGES_TO_THE_ENVIRONMENT)
    user.write_suite("true", {"cluster": {"autosuspend_mins": 10}})
    keys = {"AWS_ACCESS_KEY_ID": "made-up-id", "AWS_SECRET_ACCESS_KEY": "made-up-key"}

    ran = user.test(
        env={"ANYSCALE_HOST": "http://127.0.0.1:9", "PYTHONPATH": user.shell.root, **keys}
    )

    assert ran.code == 0, output_of(ran)
    [job] = user.target.jobs_of(user.folder.name)
    assert job["compute"]["cloud_id"] == "cld_own_store"
    assert "watching the environment" in ran.stderr
    assert "changed AWS_" not in ran.stderr


def test_a_job_that_never_starts_has_anyscales_own_words(user):
    command = write_tests(
        user,
        unsure={},
        image={"anyscale": {"image": BAD_IMAGE}},
        capacity={"anyscale": {"image": NO_CAPACITY}},
        cloud={"anyscale": {"cloud": "nowhere"}},
    )
    # Only one, so a second request would make a job.
    user.target.control(mishaps={CREATE: ["outage"]})

    user(*command, "--start-timeout", "3s")

    assert_endings(
        user.shell,
        {
            "unsure": ("not_started", 15, "Anyscale answered 503"),
            "image": ("not_started", 15, "manifest unknown"),
            "capacity": ("not_started", 32, "No instances are available"),
            "cloud": ("not_started", 15, "nowhere"),
        },
    )
    assert not user.target.jobs_of("unsure-")


def test_a_preempted_or_deleted_job_is_infrastructure(user):
    started = user.start(*write_tests(user, preempt={}, delete={}), "--jobs", "2")
    wait_for(lambda: output_of(started.so_far()).count("sleep 100\n") >= 2, 90)

    for fate in ("preempt", "delete"):
        [job] = user.target.jobs_of(f"{fate}-")
        user.target.control(**{fate: job["id"]})

    started.finish()
    assert_endings(
        user.shell,
        {
            "preempt": ("cancelled", 19, "The spot instance was reclaimed"),
            "delete": ("lost", 19, "Anyscale does not know"),
        },
    )


def test_a_token_from_a_new_log_in_is_picked_up(user, monkeypatch):
    monkeypatch.delitem(user.target.env, "ANYSCALE_CLI_TOKEN")
    (file := user.shell.root / ".anyscale/credentials.json").parent.mkdir()
    file.write_text(json.dumps({"cli_token": TOKEN}))
    user.write_suite("echo begun; sleep 100")
    started = user.start_test()
    user.wait_for_output(started, "sleep 100\n")

    user.target.control(token=(token := "aph0_made-up-and-newer"))
    user.wait_for_output(started, "wait for new credentials")
    file.write_text(json.dumps({"cli_token": token}))
    started.send_signal(signal.SIGTERM)

    assert started.finish().code == 143
    wait_for(lambda: [j["state"] for j in user.target.jobs_of(user.folder.name)] == ["TERMINATED"])


def test_a_cancel_reaches_a_job_that_was_being_submitted(user):
    started = start_and_hold_the_last_request(user)

    started.send_signal(signal.SIGTERM)
    user.target.control(release=True)

    assert started.finish().code == 143
    wait_for(lambda: [j["state"] for j in user.target.jobs_of(user.folder.name)] == ["TERMINATED"])


def test_a_job_that_comes_after_the_cancel_is_named_and_then_found_without_its_id(user):
    started = start_and_hold_the_last_request(user)
    started.send_signal(signal.SIGTERM)
    ran = started.finish()
    assert ran.code == 143
    assert f"may still be running. `job-wrapper cancel {user.folder.name}`" in output_of(ran)

    user.target.control(release=True, mishaps={"/production_jobs/": ["outage"]})
    wait_for(user.target.live_jobs)
    assert list(user.shell.root.rglob("start.sh"))

    failed = user("cancel", user.folder.name)
    assert failed.code == 19
    assert "503: Down for maintenance" in failed.stderr
    assert user.target.live_jobs()

    assert user("cancel", user.folder.name).code == 0
    wait_for(lambda: not user.target.live_jobs())
    assert not list(user.shell.root.rglob("start.sh")), "the staged working directory was left"


def test_a_submit_that_fails_while_it_announces_the_job_has_made_one(user):
    command = [*user.target.under, sys.executable, "-c", BROKEN_SUBMITS]

    ran = subprocess.run(
        command, env=user.shell.env | user.target.env, capture_output=True, text=True
    )

    assert ran.stdout == "False False\nTrue True\n", ran.stderr


def test_what_is_wrong_is_said_before_anything_is_sent(user):
    (user.shell.dir / "bad.yaml").write_text("head_node: {instance_type: a, resources: {CPU: -1}}")
    command = write_tests(
        user,
        compute={"cluster": {"cluster_compute": "bad.yaml"}},
        image={"anyscale": {"image": "a:b:c"}},
        token={},
    )

    ran = user(*command, env={"ANYSCALE_CLI_TOKEN": "aph0_made-up-and-wrong"})

    assert_endings(
        user.shell,
        {
            "compute": ("not_started", 11, r"bad\.yaml"),
            "image": ("not_started", 11, ""),
            "token": ("not_started", 12, "set ANYSCALE_CLI_TOKEN"),
        },
    )
    assert "Could not" not in output_of(ran)


def test_a_missing_sdk_names_the_extra(shell):
    (shell.root / "anyscale.py").write_text("raise ModuleNotFoundError('no module anyscale')")
    (shell.dir / "release_tests.yaml").write_text("- {name: a, run: {script: 'true'}}")
    ran = shell("test", "a", "--backend", "anyscale", "--dry-run", env={"PYTHONPATH": shell.root})
    assert ran.code
    assert "pip install '.[anyscale]'" in output_of(ran)
