"""The SageMaker back end's request, and how it reads what comes back. No server is needed."""

import io
import json
import os
import tarfile
import threading
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError

from job_wrapper.backends import Fault, Job, JobState
from job_wrapper.backends.sagemaker import records
from job_wrapper.backends.sagemaker.backend import SageMakerBackend
from job_wrapper.backends.sagemaker.monitoring import JobLog, read_status
from job_wrapper.backends.sagemaker.records import deciding_host, run_summary
from job_wrapper.backends.sagemaker.resources import Storage
from job_wrapper.backends.sagemaker.storage import Bucket
from job_wrapper.errors import Refusal
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.summary import Outcome, Summary
from job_wrapper.record.verdict import Code
from job_wrapper.suite import Test
from job_wrapper.wrapper.plan import Plan, Step

RUN_ID = "20250101-000000-000-abcdef"
IMAGE = "123456789012.dkr.ecr.eu-west-1.amazonaws.com/app:1"
ROLE = "arn:aws:iam::123456789012:role/team/trainer"


@pytest.fixture
def render(tmp_path):
    (tmp_path / "empty").mkdir()

    def render(name="sample", timeout=600, variables=None, **keys):
        section = {"image": IMAGE, "role": ROLE, "region": "eu-west-1", **keys}
        definition = {"name": name, "run": {"script": "true"}, "sagemaker": section}
        test = Test.from_definition(definition, tmp_path / "release_tests.yaml")
        plan = Plan(name, Step("true", timeout), working_dir=str(tmp_path), run_id=RUN_ID)
        return SageMakerBackend(None).render(Job(RUN_ID, test, plan, variables or {}, 100))

    return render


def test_the_request_has_a_backstop_and_no_retries_or_variables(render):
    request = render(spot=True, variables={"COLOUR": "red"})["CreateTrainingJob"]

    limits = request["StoppingCondition"]
    assert 600 + 100 < limits["MaxRuntimeInSeconds"] == limits["MaxWaitTimeInSeconds"] - 100
    assert (request["RoleArn"], request["EnableManagedSpotTraining"]) == (ROLE, True)
    assert "s3://sagemaker-eu-west-1-123456789012/" in request["OutputDataConfig"]["S3OutputPath"]
    assert not {"RetryStrategy", "Environment"} & request.keys()


def test_no_time_limit_means_the_longest_that_sagemaker_has(render):
    limits = render(timeout=None)["CreateTrainingJob"]["StoppingCondition"]

    assert limits["MaxRuntimeInSeconds"] == 28 * 24 * 3600


@pytest.mark.parametrize(
    ("name", "start"), [("a_b.c (aws)", "a-b-c-aws-"), ("日本", ""), ("x" * 99, "x" * 36 + "-")]
)
def test_any_tests_name_makes_a_legal_jobs_name(render, name, start):
    assert render(name)["CreateTrainingJob"]["TrainingJobName"] == start + RUN_ID


@pytest.mark.parametrize(
    ("region", "partition"),
    [("cn-north-1", "aws-cn"), ("eusc-de-east-1", "aws-eusc"), ("zz-new-1", "aws")],
)
def test_an_arn_names_its_regions_partition(render, region, partition):
    shown = render(region=region, role="trainer", image=IMAGE.replace("eu-west-1", region))

    assert shown["CreateTrainingJob"]["RoleArn"].startswith(f"arn:{partition}:iam::")


def test_a_made_role_is_named_for_what_it_reaches(render):
    def role(**keys):
        return render(role=None, create_role=True, **keys)["CreateTrainingJob"]["RoleArn"]

    assert role(inputs={"a": "s3://one/a"}) == role(name="other", inputs={"b": "s3://one/b"})
    assert role(inputs={"a": "s3://one/a"}) != role(inputs={"a": "s3://two/a"})


def test_a_made_role_only_reads_inputs_and_takes_a_prefix_literally(render):
    keys = {"storage": "s3://own/a*", "inputs": {"a": "s3://one/a"}}
    grants = render(role=None, create_role=True, **keys)["role_policy"]["Statement"]

    (writing,) = [grant for grant in grants if "s3:PutObject" in grant["Action"]]
    assert all(place.startswith("arn:aws:s3:::own/a${*}/") for place in writing["Resource"])


def test_a_made_role_may_use_a_buckets_key_but_only_through_s3(render):
    grants = render(role=None, create_role=True)["role_policy"]["Statement"]

    (keys,) = [grant for grant in grants if "kms:Decrypt" in grant["Action"]]
    assert "kms:GenerateDataKey" in keys["Action"]
    assert keys["Condition"] == {"StringLike": {"kms:ViaService": "s3.eu-west-1.*"}}


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "production-training"},
        {"secret": "production/database"},
        {"run_id": "another"},
        {"region": "127.0.0.1/"},
        {"state": "../files"},
        {"download": ["../../home"]},
    ],
)
def test_a_stored_handle_reaches_nothing_but_its_runs_own(changes):
    stored = {
        "name": f"sample-{RUN_ID}",
        "run_id": RUN_ID,
        "region": "eu-west-1",
        "storage": None,
        "instances": 1,
        "state": "sample/full",
        "download": ["model"],
        "secret": f"job-wrapper/trainer/{RUN_ID}",
        "timeout_is_a_pass": False,
    }
    assert SageMakerBackend(None).checked_handle(stored, RUN_ID) == stored
    with pytest.raises(ValueError, match=r"another job|validation error"):
        SageMakerBackend(None).checked_handle(stored | changes, RUN_ID)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"image": None}, "`sagemaker.image` is missing"),
        ({"image": "python:3.12"}, "pulls only from ECR"),
        ({"image": {"repository": "ghcr.io/me/app"}}, "pulls only from ECR"),
        ({"image": {"dockerfil": "x"}}, r"sagemaker\.image\.dockerfil: Extra"),
        ({"image": IMAGE + "1" * 255}, "at most 255 characters for AlgorithmSpecification"),
        ({"region": "us-east-1"}, "the image is in eu-west-1, and the job in us-east-1"),
        ({"role": None}, "set `sagemaker.role`, or"),
        ({"create_role": True}, "not both"),
        ({"instance_type": "m5.large"}, "such as ml.m5.large"),
        ({"subnets": "subnet-1"}, "together"),
        ({"storage": "gs://bucket"}, "`sagemaker.storage` must be a URI such as s3://"),
        ({"inputs": {"a": "s3://No_Bucket/x"}}, "illegal bucket name"),
        ({"inputs": {"a b": "s3://one/x"}}, "is not a name"),
        ({"inputs": {"code": "s3://one/x"}}, "job-wrapper's own"),
        ({"inputs": {"a": "absent"}}, "absent: No such file"),
        ({"inputs": {"a": "empty"}}, "has no files"),
        ({"inputs": {f"i{n}": "s3://one/x" for n in range(20)}}, "20 items for InputDataConfig"),
        ({"tags": {"team": "a;b"}}, r"does not take 'a;b' for Tags\[0\]\.Value"),
        ({"timeout": 29 * 24 * 3600}, "at most 28 days"),
        ({"variables": {"API_TOKEN": "x" * 70_000}}, "Secrets Manager holds 64KiB"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_sent(render, keys, message):
    with pytest.raises(Refusal, match=message):
        render(**keys)


@pytest.mark.parametrize(
    ("status", "steps", "reason", "state", "code"),
    [
        ("InProgress", ["Training:Downloading the training image"], "", JobState.STARTING, None),
        ("Stopping", ["Training:", "Stopping:"], "", JobState.RUNNING, None),
        ("InProgress", ["Training:", "Interrupted:", "Starting:"], "", JobState.RUNNING, 19),
        ("Stopped", ["Training:", "MaxRuntimeExceeded:"], "", JobState.ENDED, Code.PLATFORM),
        ("Stopped", ["Starting:", "MaxWaitTimeExceeded:"], "", JobState.ENDED, Code.RESOURCES),
        ("Failed", ["Failed:"], "Please use an instance type with more memory", JobState.ENDED, 40),
        ("Failed", ["Failed:"], "AlgorithmError: no manifest", JobState.ENDED, None),
    ],
)
def test_only_the_platforms_doings_are_faults(status, steps, reason, state, code):
    history = [dict(zip(("Status", "StatusMessage"), s.split(":"), strict=True)) for s in steps]
    job = {"TrainingJobStatus": status, "SecondaryStatusTransitions": history}

    read = read_status(job | {"FailureReason": reason})

    assert (read.state, read.fault and read.fault.code) == (state, code)


@pytest.mark.parametrize(
    ("outcomes", "condition", "expected"),
    [
        (["success", None], None, "lost"),
        (["cancelled", "failed", None], None, "failed"),
        (["failed", None], "platform_failed", "lost"),
        (["timeout", "cancelled"], None, "timeout"),
        (["timeout", None], "timeout_is_a_pass", "lost"),
        (["timeout", "own timeout", "cancelled"], "timeout_is_a_pass", "timeout"),
        (["success", "cancelled"], None, "cancelled"),
    ],
)
def test_the_run_takes_the_outcome_that_explains_the_others(outcomes, condition, expected):
    def ended(how):
        outcome = Outcome(how.removeprefix("own "))
        return Summary(RUN_ID, "sample", "", outcome=outcome, deadline_hit=how == "timeout")

    summaries = {
        f"algo-{number}": outcome and ended(outcome) for number, outcome in enumerate(outcomes, 1)
    }
    conditions = {name: name == condition for name in ("platform_failed", "timeout_is_a_pass")}

    assert run_summary(summaries, deciding_host(summaries, **conditions)).outcome == expected


def test_records_stay_in_s3_until_they_are_in_the_runs_folder(tmp_path, monkeypatch):
    removed, storage = [], Storage.of("s3://own/jobs", "eu-west-1", "")
    bucket = SimpleNamespace(storage=storage, remove=removed.append)
    monkeypatch.setattr(SageMakerBackend, "_bucket", lambda *_: bucket)
    monkeypatch.setattr(records, "fetch_records", lambda *_: {})
    handle = {"run_id": RUN_ID, "instances": 2, "secret": None, "timeout_is_a_pass": False}
    backend, in_the_way = SageMakerBackend(None), tmp_path / "artifacts"
    in_the_way.touch()

    with pytest.raises(Refusal, match="cannot file the record"):
        backend.collect(handle, RunFolder(tmp_path))
    backend.cleanup(handle)
    assert removed == [storage.launch(RUN_ID)]

    in_the_way.unlink()
    backend.collect(handle, RunFolder(tmp_path))
    backend.cleanup(handle)
    assert storage.records(RUN_ID) in removed


def page(token, *texts):
    events = [{"timestamp": 1, "message": text} for text in texts]
    return {"events": events, "nextForwardToken": token}


def cloudwatch(pages):
    """`pages` has the answers, in turn, for each stream and token."""

    def get_log_events(logStreamName, nextToken=None, **_):
        if isinstance(answer := pages[logStreamName, nextToken].pop(0), Exception):
            raise answer
        return answer

    listing = [{"logStreams": [{"logStreamName": name} for name, _ in pages]}]
    paginator = SimpleNamespace(paginate=lambda **_: listing)
    return SimpleNamespace(get_log_events=get_log_events, get_paginator=lambda _: paginator)


def test_the_log_has_no_gap_after_an_empty_page_or_a_failed_call():
    pages = {
        ("job/algo-1-9", None): [page("a")],
        ("job/algo-1-9", "a"): [page("b", "one")],
        ("job/algo-1-9", "b"): [page("b")],
        ("job/algo-2-9", None): [ConnectionError(), page("c", "two")],
    }
    logs, streams = cloudwatch(pages), JobLog("job", RUN_ID, 2)

    with pytest.raises(ConnectionError):
        streams.read(logs)
    assert streams.read(logs) == b"[algo-1] one\n[algo-2] two\n"


def test_the_log_goes_on_after_its_token_has_expired():
    expired = ClientError({"Error": {"Code": "InvalidParameterException"}}, "GetLogEvents")
    pages = {
        ("job/algo-1-9", None): [page("old", "one", "two"), page("new", "one")],
        ("job/algo-1-9", "old"): [expired],
        ("job/algo-1-9", "new"): [page("newer", "two", "three")],
    }
    logs, streams = cloudwatch(pages), JobLog("job", RUN_ID, 1)

    assert [streams.read(logs), streams.read(logs)] == [b"one\ntwo\n", b"three\n"]


def bucket_that_holds(content):
    s3 = SimpleNamespace(get_object=lambda **_: {"Body": io.BytesIO(content)})
    storage = Storage.of("s3://own", "eu-west-1", "")
    return Bucket(SimpleNamespace(client=lambda _: s3), storage, threading.Event())


def test_an_archive_is_unpacked_only_into_its_folder(tmp_path):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        link = tarfile.TarInfo("latest")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in ("./deep/model.json", "../beside", str(tmp_path / "absolute")):
            member = tarfile.TarInfo(name)
            member.size = 2
            archive.addfile(member, io.BytesIO(b"{}"))
    bucket = bucket_that_holds(buffer.getvalue())

    left_out = bucket.fetch_archive(bucket.storage.root.child("model.tar.gz"), tmp_path / "model")

    assert left_out == ["latest", "../beside", str(tmp_path / "absolute")]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert json.loads((tmp_path / "model/deep/model.json").read_text()) == {}


def test_an_archive_that_breaks_off_leaves_no_part_of_a_file(tmp_path):
    buffer, weights = io.BytesIO(), os.urandom(3 << 20)
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        member = tarfile.TarInfo("weights")
        member.size = len(weights)
        archive.addfile(member, io.BytesIO(weights))
    bucket = bucket_that_holds(buffer.getvalue()[: 2 << 20])

    with pytest.raises(Fault, match="is damaged"):
        bucket.fetch_archive(bucket.storage.root.child("model.tar.gz"), tmp_path)

    assert not list(tmp_path.iterdir())
