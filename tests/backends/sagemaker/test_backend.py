"""The SageMaker back end, from the command line to the stand-in's instances."""

import json
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

from support.backends import output_of
from support.machine import wait_for
from support.sagemaker_registry import import_tiny_base, private_podman
from support.sagemaker_service import ACCOUNT, IMAGE, Rejected

pytestmark = [pytest.mark.xdist_group("sagemaker"), pytest.mark.timeout(240)]

DEFAULT_BUCKET = f"sagemaker-us-east-1-{ACCOUNT}"
TRAIN = """#!/bin/bash -e
echo "$SM_CURRENT_HOST_RANK of $SM_HOST_COUNT has" $(ls $SM_CHANNEL_DATA) $(ls $SM_CHANNEL_PEOPLE)
test ! -e data
echo run >> /opt/ml/checkpoints/$SM_CURRENT_HOST
echo weights > "$SM_MODEL_DIR/$SM_CURRENT_HOST.bin"
echo report > "$SM_OUTPUT_DATA_DIR/$SM_CURRENT_HOST.txt"
echo "{\\"rank\\": $SM_CURRENT_HOST_RANK}" > "$TEST_OUTPUT_JSON"
"""


@pytest.fixture
def user(user_of):
    user = user_of("sagemaker")
    yield user
    wait_for(lambda: not user.target.live_jobs(), 60)


@pytest.fixture
def aws(user):
    service = user.target.service
    yield service
    service.fate, service.mishaps = None, {}


@pytest.fixture
def podman():
    with tempfile.TemporaryDirectory() as folder:
        env = private_podman(Path(folder))
        yield env, import_tiny_base(Path(folder), os.environ | env)


def section(**keys):
    return {"sagemaker": {"image": IMAGE, "role": "given", **keys}}


def texts_in(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_a_task_on_two_instances_and_then_again(user, aws, podman):
    (env, base), work = podman, user.shell.dir
    aws.s3.create_bucket(Bucket="datasets")
    aws.s3.put_object(Bucket="datasets", Key="all/persons.json", Body=b"[]")
    (work / "data").mkdir()
    for name in ("a.txt", "b.txt"):
        (work / "data" / name).write_text(f"sample {name}")
    (work / "Dockerfile").write_text("RUN echo installed > /packages\n")
    (work / "train.sh").write_text(TRAIN)
    (work / "train.sh").chmod(0o755)
    keys = section(
        image={"base": base, "repository": "task6"},
        role=None,
        create_role=True,
        instance_count=2,
        state="keep",
        inputs={
            "data": {"source": "data", "sharded": True},
            "people": "s3://datasets/all/persons.json",
        },
    )
    user.write_suite("./train.sh", keys)

    first = user.test(env=env)

    assert first.code == 0, output_of(first)
    assert "[algo-1] 0 of 2 has a.txt persons.json\n" in first.stdout
    assert "[algo-2] 1 of 2 has b.txt persons.json\n" in first.stdout
    assert len(re.findall(r"Layer \w{12}: ", first.stdout)) == 2
    assert "data: 2 file(s) sent, 0 unchanged." in first.stdout
    record, request = user.record(), aws.job_of(user.folder.name).request
    assert (record["outcome"], record["return_code"]) == ("success", 0)
    assert record["reason"].startswith("On all 2 instances: ")
    assert (record["results"], record["uploaded_results"]) == ({"rank": 0}, False)
    own = texts_in(user.folder / "artifacts/instances/algo-2")
    assert json.loads(own["results.json"]) == {"rank": 1}
    assert "1 of 2 has" in own["log.txt"]
    assert "0 of 2 has" not in own["log.txt"]
    image = request["AlgorithmSpecification"]["TrainingImage"]
    assert image.startswith(f"{aws.registry.host}/task6@sha256:")
    role = request["RoleArn"].rpartition("/")[2]
    policy = json.dumps(aws.iam.get_role_policy(RoleName=role, PolicyName="job-wrapper"))
    assert set(re.findall(r'arn:aws:s3:::([^/"]+)', policy)) == {DEFAULT_BUCKET, "datasets"}

    (work / "data/b.txt").write_text("changed")
    second = user.test(env=env)

    assert second.code == 0, output_of(second)
    assert "data: 1 file(s) sent, 1 unchanged." in second.stdout
    assert "code: 0 file(s) sent, 3 unchanged." in second.stdout
    assert aws.registry.pushes("task6") == 1
    again = aws.job_of(user.folder.name).request
    assert again["AlgorithmSpecification"]["TrainingImage"] == image
    assert again["RoleArn"] == request["RoleArn"]
    assert texts_in(user.folder / "artifacts/sagemaker") == {
        **{f"state/algo-{n}": "run\nrun\n" for n in (1, 2)},
        **{f"model/algo-{n}.bin": "weights\n" for n in (1, 2)},
        **{f"output/algo-{n}.txt": "report\n" for n in (1, 2)},
    }
    assert not aws.keys(DEFAULT_BUCKET, f"job-wrapper/runs/{user.folder.name}")


def test_only_a_retry_of_unfinished_work_takes_up_a_fresh_state(user):
    script = 'echo "saved: $(ls /opt/ml/checkpoints)."; touch /opt/ml/checkpoints/$STEP; exit $CODE'
    user.write_suite(script, section(state="fresh"), env={"STEP": None, "CODE": None})

    def saved_before(build, retry, code):
        env = {"BUILDKITE": "true", "BUILDKITE_BUILD_NUMBER": build, "BUILDKITE_RETRY_COUNT": retry}
        ran = user.test(env=env | {"STEP": f"{build}-{retry}", "CODE": code})
        assert ran.summary["return_code"] == int(code), output_of(ran)
        return re.search(r"^saved: ([^.]*)\.$", ran.stdout, re.MULTILINE)[1]

    assert saved_before(build="1", retry="0", code="1") == ""
    # The first attempt of this build never got as far as SageMaker.
    assert saved_before(build="2", retry="1", code="1") == ""
    assert saved_before(build="2", retry="2", code="0") == "2-1"
    assert saved_before(build="2", retry="3", code="0") == ""


def test_one_failed_instance_fails_the_run(user):
    script = '[ "$SM_CURRENT_HOST" = algo-1 ] || exit 7'
    user.write_suite(script, section(instance_count=2))

    ran = user.test()

    assert ran.code == 40, output_of(ran)
    assert (ran.summary["outcome"], ran.summary["return_code"]) == ("failed", 7)
    assert ran.summary["reason"].startswith("On algo-2: ")
    assert "algo-2: failed" in ran.stdout


def test_an_interrupted_job_is_infrastructure_and_does_not_run_twice(user, aws):
    # Not only a spot job: SageMaker also starts one again after it has repaired a GPU.
    user.write_suite("set +x; echo begun; sleep 100")
    started = user.start_test()
    user.wait_for_output(started, "\nbegun\n")
    job = aws.job_of(user.folder.name)
    started.kill()  # so that nobody stops the restart
    started.wait()

    job.interrupt()

    wait_for(lambda: not job.is_live, 60)
    attached = user("attach", "last")
    assert attached.code == 19, output_of(attached)
    assert "Spot instances were interrupted" in user.record()["verdict"]["reason"]
    assert output_of(attached).count("\nbegun\n") == 1
    assert "a run does not start twice" in output_of(attached)


def test_lost_answers_start_one_job_and_leave_no_secret(user, aws):
    outage = Rejected(503, "ServiceUnavailable", "Try later")
    aws.mishaps = {"CreateTrainingJob": ["drop", "drop"]}
    aws.s3.create_bucket(Bucket="own")
    aws.s3.put_object(Bucket="own", Key="jobs/state/sample/full/old", Body=b"")
    script = (
        'ls /opt/ml/checkpoints; echo "length ${#API_TOKEN}"; until [ -e "$GO" ]; do sleep .1; done'
    )
    keys = section(storage="s3://own/jobs", state="fresh")
    user.write_suite(script, keys, env={"API_TOKEN": None, "GO": str(user.shell.root / "go")})
    before = len(aws.jobs)
    started = user.start_test(env={"API_TOKEN": "made-up-token"})
    user.wait_for_output(started, "length 13")
    sent = [aws.s3.get_object(Bucket="own", Key=key)["Body"].read() for key in aws.keys("own")]
    aws.mishaps["DescribeTrainingJob"] = [outage, outage]
    user.wait_for_output(started, "which goes on: cannot ask about the job: ServiceUnavailable")

    (user.shell.root / "go").touch()

    ran = started.finish()
    assert ran.code == 0, output_of(ran)
    assert len(aws.jobs) == before + 1
    assert "\nold\n" not in ran.stdout
    sent.append(json.dumps(aws.job_of(user.folder.name).request).encode())
    assert not [content for content in sent if b"made-up-token" in content]
    assert not [
        s for s in aws.secrets.list_secrets()["SecretList"] if user.folder.name in s["Name"]
    ]


@pytest.mark.parametrize(
    ("fate", "keys", "code", "words"),
    [
        ("CapacityError: Unable to provision ml.p5", {}, 13, "Unable to provision ml.p5"),
        ("wait", {}, 32, "Insufficient capacity error from EC2"),
        (None, {"image": f"{IMAGE}-typo"}, 14, "Unable to download training image"),
        (None, {"role": "absent"}, 11, "Could not assume role"),
        (
            None,
            {"storage": "s3://absent/jobs"},
            12,
            "cannot write to s3://absent/jobs: NoSuchBucket",
        ),
    ],
)
def test_a_job_that_cannot_start_is_infrastructure_in_awss_words(
    user, aws, fate, keys, code, words
):
    aws.fate = fate
    user.write_suite("true", section(**keys))

    ran = user.test("--start-timeout", "1s" if fate == "wait" else "1m")

    assert (ran.code, ran.summary["outcome"]) == (code, "not_started"), output_of(ran)
    assert words in ran.summary["reason"]
    assert not aws.keys(DEFAULT_BUCKET, f"job-wrapper/runs/{user.folder.name}")


def test_a_role_that_sagemaker_cannot_see_yet_is_waited_for(user, aws):
    unseen = Rejected(400, "ValidationException", "Error message from S3: Access Denied")
    denied = Rejected(400, "AccessDeniedException", "assumed-role/ci may not iam:PassRole")
    aws.mishaps = {"CreateTrainingJob": [unseen, denied]}
    user.write_suite("true", section(role=None, create_role=True))

    ran = user.test()

    assert "Waiting for SageMaker to see the role." in ran.stdout
    assert ran.code == 12, output_of(ran)
    assert "iam:PassRole" in ran.summary["reason"]


def test_a_roles_name_finds_its_path_and_a_long_grace_is_warned_of(user, aws):
    aws.iam.create_role(RoleName="console", Path="/service-role/", AssumeRolePolicyDocument="{}")
    aws.fate = "CapacityError: none"
    user.write_suite("true", section(role="console"), grace="3m")

    ran = user.test()

    assert ran.code == 13, output_of(ran)
    assert aws.job_of(user.folder.name).request["RoleArn"].endswith("role/service-role/console")
    assert "Warning: run.grace is 3m, but a job that SageMaker stops" in ran.stdout


def test_a_cancel_during_the_build_starts_no_job(user, aws, podman):
    env, base = podman
    (user.shell.dir / "Dockerfile").write_text("RUN sleep 100\n")
    user.write_suite("true", section(image={"base": base}))
    before = len(aws.jobs)
    started = user.start_test(env=env)
    user.wait_for_output(started, "RUN sleep 100")

    started.send_signal(signal.SIGTERM)

    ran = started.finish()
    assert (ran.code, ran.summary["outcome"]) == (143, "not_started"), output_of(ran)
    assert len(aws.jobs) == before
    wait_for(lambda: not user.shell.processes())


@pytest.mark.parametrize(
    ("unset", "advice"),
    [("AWS_ACCESS_KEY_ID", "set AWS_ACCESS_KEY_ID"), ("AWS_DEFAULT_REGION", "`sagemaker.region`")],
)
def test_it_says_what_to_set(user, unset, advice):
    user.write_suite("true")
    del user.shell.env[unset]

    ran = user.test()

    assert ran.code == 12, output_of(ran)
    assert advice in ran.summary["reason"]
    assert "Could not" not in output_of(ran)
