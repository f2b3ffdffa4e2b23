"""Uploads under the policies that real roles and buckets have."""

import random
import re

import pytest

from uploaders import StoreError, Task
from uploaders.stores.clients import StoreClients
from uploaders.transfer import Transfer

DENIED = 403, "AccessDenied", "Access Denied"
LARGE = random.randbytes(9 << 20)


def performer():
    """Does one try of each task, with one set of clients."""
    stores = StoreClients()
    return lambda task: stores.perform(Transfer(task, 0, 1, False, False))


def creates_an_object(method, path):
    return path.endswith("?uploads") or (method == "PUT" and "uploadId" not in path)


def has_acl(headers):
    return headers["x-amz-acl"] == "bucket-owner-full-control"


def ordinary_role(method, path, headers):
    return DENIED if "x-amz-acl" in headers else None


def store_without_acls(method, path, headers):
    if "x-amz-acl" in headers:
        return 400, "InvalidArgument", f"Unsupported value for canned acl '{headers['x-amz-acl']}'"
    return None


def demands_the_acl(method, path, headers):
    return DENIED if creates_an_object(method, path) and not has_acl(headers) else None


def allows_all(method, path, headers):
    return None


@pytest.mark.parametrize(
    ("rule", "first", "acls"),
    [
        (ordinary_role, 0, [True, False, False, False]),
        (ordinary_role, 2, [True, False, False, False]),
        (store_without_acls, 1, [True, False, False, False]),
        (demands_the_acl, 0, [True] * 3),
        (allows_all, 0, [True] * 3),
    ],
)
def test_the_acl_is_sent_wherever_it_is_allowed(gate, s3, rule, acls, first):
    gate.rule = rule
    tasks = [
        Task("probe", s3.uri),
        Task("put", f"{s3.uri}/small", data=b"small"),
        Task("put", f"{s3.uri}/large", data=LARGE),
    ]
    perform = performer()
    for task in tasks[first:] + tasks[:first]:
        perform(task)
    assert (s3.read("small"), s3.read("large")) == (b"small", LARGE)
    assert [has_acl(r[2]) for r in gate.requests if creates_an_object(*r[:2])] == acls


def test_one_bucket_forbids_the_acl_in_one_folder_and_demands_it_in_another(gate, s3):
    def rule(method, path, headers):
        return (demands_the_acl if "/theirs" in path else ordinary_role)(method, path, headers)

    gate.rule, perform = rule, performer()
    for name in ("ours/1", "theirs/1", "ours/2"):
        perform(Task("put", f"{s3.uri}/{name}", data=b"x"))
    assert s3.names() == ["ours/1", "ours/2", "theirs/1"]


def test_a_refusal_for_another_cause_does_not_cost_later_objects_their_acl(gate, s3):
    gate.rule, perform = lambda method, path, headers: DENIED, performer()
    with pytest.raises(StoreError):
        perform(Task("put", f"{s3.uri}/a", data=b"x"))
    gate.rule = allows_all
    perform(Task("put", f"{s3.uri}/a", data=b"x"))
    assert has_acl(gate.requests[-1][2])


@pytest.mark.parametrize(
    ("action", "refused", "rights"),
    [
        ("probe", "?uploads", ["kms:GenerateDataKey", "kms:Decrypt"]),
        ("put", "partNumber", ["kms:GenerateDataKey", "kms:Decrypt"]),
        ("get", "/key", ["kms:Decrypt"]),
    ],
)
def test_a_refusal_names_the_kms_rights(gate, s3, tmp_path, action, refused, rights):
    gate.rule = lambda method, path, headers: DENIED if refused in path else None
    (tmp_path / "file").write_bytes(LARGE)
    with pytest.raises(StoreError) as refusal:
        performer()(Task(action, f"{s3.uri}/key", tmp_path / "file"))
    assert re.findall(r"kms:\w+", str(refusal.value)) == rights
    assert not refusal.value.retryable


def test_a_suite_keeps_its_record_and_history_under_an_ordinary_role(gate, s3, shell, suite):
    gate.rule = ordinary_role
    suite(one="""echo '{"seconds": 1}' >"$TEST_OUTPUT_JSON" """)
    run = shell("test", "--upload", f"{s3.uri}/ci", env=gate.env)
    assert (run.code, run.summary["undelivered"]) == (0, [])
    written = {path for method, path, _ in gate.requests if method == "PUT"}
    assert written == {f"/{s3.bucket}/{name}" for name in s3.names()}
    assert any(not name.startswith("ci/one/") for name in s3.names())
