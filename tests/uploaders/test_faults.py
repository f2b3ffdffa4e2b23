"""Retries, deadlines and ordering, against stores that misbehave."""

import contextlib
import hashlib
import http.server
import math
import queue
import threading
import time

import pytest

from support.machine import wait_for
from support.stores import faulty_proxy
from uploaders import StoreError, Task, get, put
from uploaders.stores.common import AccessDeniedError
from uploaders.transfer import Source, Transfer

MIB = 1024 * 1024
both_clouds = pytest.mark.parametrize("store", ["s3", "gcs"], indirect=True)


@pytest.fixture
def behind_proxy(new_courier):
    with contextlib.ExitStack() as stack:

        def start(store, fault):
            url = stack.enter_context(faulty_proxy(store.url, fault))
            return new_courier(dict.fromkeys(store.env, url))

        yield start


@pytest.fixture
def scripted(use_environment):
    """Have `answer(request)` stand in for both clouds, where a proxy's faults are too coarse."""
    with contextlib.ExitStack() as stack:

        def start(answer):
            methods = dict.fromkeys(["do_GET", "do_PUT", "do_POST"], answer)
            handler = type("Handler", (http.server.BaseHTTPRequestHandler,), methods)
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            url = f"http://127.0.0.1:{server.server_port}"
            use_environment(AWS_ENDPOINT_URL=url, STORAGE_EMULATOR_HOST=url)

        yield start


def read_body(request):
    return request.rfile.read(int(request.headers.get("Content-Length", 0)))


def reply(request, status, body=b"", headers=()):
    """With no length, so that closing the connection ends the body."""
    request.send_response(status)
    for name, value in dict(headers).items():
        request.send_header(name, value)
    request.end_headers()
    request.wfile.write(body)


def in_turn(*faults):
    remaining = iter(faults)
    return lambda method, path: next(remaining, None)


def until(condition):
    """A deadline that passes when the condition holds."""
    return lambda: 0.0 if condition() else math.inf


@both_clouds
@pytest.mark.parametrize("faults", [(503, "drop", 429), ("hang",), ("drip",)], ids=str)
def test_passing_faults_are_retried(store, behind_proxy, within, faults):
    retries = []
    task = Task("put", f"{store.uri}/a", data=b"a")
    courier = behind_proxy(store, in_turn(*faults))
    [result] = courier.run([task], within(), lambda task, error: retries.append(task))
    assert result.error is None
    assert retries == [task] * len(faults)
    assert store.read("a") == b"a"


def test_throttling_that_comes_with_status_400_is_retried(scripted, tmp_path):
    answers = [(400, b"<Error><Code>ThrottlingException</Code></Error>"), (200, b"")]
    scripted(lambda request: (read_body(request), reply(request, *answers.pop(0))))
    (tmp_path / "a").write_text("a")
    put(tmp_path / "a", "s3://bucket/a")
    assert answers == []


def test_only_a_body_of_some_size_waits_for_the_stores_consent(scripted, tmp_path):
    expects = {}

    def answer(request):
        expects[len(read_body(request))] = request.headers["Expect"]
        reply(request, 200)

    scripted(answer)
    for size in (10, MIB):
        (tmp_path / str(size)).write_bytes(bytes(size))
    put(tmp_path, "s3://bucket")
    assert expects == {10: None, MIB: "100-continue"}


def test_parts_keep_their_sha256_for_a_store_that_ignores_crc32(scripted, tmp_path):
    matches = []

    def answer(request):
        digest = hashlib.sha256(read_body(request)).hexdigest()
        matches.append(request.headers["X-Amz-Content-SHA256"] == digest)
        reply(request, 200, b"<Result><UploadId>1</UploadId></Result>", {"ETag": "tag"})

    scripted(answer)
    (tmp_path / "a").write_bytes(bytes(9 * MIB))
    put(tmp_path / "a", "s3://bucket/a")
    assert matches == [True] * 4


def test_a_download_from_google_that_ends_early_is_retried(scripted, tmp_path):
    bodies = [b"1234", b"123456789"]
    headers = {"x-goog-hash": "crc32c=4waSgw==", "x-goog-stored-content-length": "9"}

    def answer(request):
        is_download = "alt=media" in request.path
        reply(request, 200, bodies.pop(0) if is_download else b"{}", headers)

    scripted(answer)
    get("gs://bucket/a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == b"123456789"


def test_a_slow_link_to_google_is_not_taken_for_a_silent_one(scripted, monkeypatch, tmp_path):
    monkeypatch.setattr("uploaders.stores.gcs.SOCKET_TIMEOUT_SECONDS", 2)
    monkeypatch.setattr("uploaders.stores.gcs._ONE_TRY", {"retry": None, "timeout": 2})
    sizes = []

    def answer(request):
        if request.command == "PUT":
            time.sleep(2.5)
            sizes.append(len(read_body(request)))
            reply(request, 403)
        else:
            read_body(request)
            reply(request, 200, b"{}", {"Location": f"http://{request.headers['Host']}/session"})

    scripted(answer)
    (tmp_path / "a").write_bytes(bytes(16 * MIB))
    with pytest.raises(AccessDeniedError):
        put(tmp_path / "a", "gs://bucket/a")
    assert sizes[0] == 16 * MIB


@both_clouds
def test_a_refusal_is_not_retried(store, behind_proxy, within):
    courier = behind_proxy(store, in_turn(403))
    [result] = courier.run([Task("put", f"{store.uri}/a", data=b"a")], within())
    assert "access denied" in result.error


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_the_deadline_gives_the_last_cause(new_courier, scheme):
    retries = []
    [result] = new_courier().run(
        [Task("put", f"{scheme}://bucket/a", data=b"a")],
        until(lambda: len(retries) >= 2),
        lambda task, error: retries.append(error),
    )
    assert "unreachable" in result.error
    assert "refused" in result.error


def test_the_library_gives_up_after_a_few_tries(tmp_path):
    (tmp_path / "a").touch()
    with pytest.raises(StoreError, match="unreachable") as failure:
        put(tmp_path / "a", "s3://bucket/a")
    assert failure.value.retryable


def test_hung_work_does_not_hold_up_the_next_run(s3, behind_proxy, within):
    hung = []

    def fault(method, path):
        if "stuck" not in path:
            return None
        hung.append(path)
        return "hang"

    courier = behind_proxy(s3, fault)
    stuck = [Task("put", f"{s3.uri}/stuck-{number}", data=b"x") for number in range(100)]
    results = courier.run(stuck, until(lambda: len(hung) >= 16))
    assert all("did not answer" in result.error for result in results)

    [result] = courier.run([Task("put", f"{s3.uri}/output.json", data=b"{}")], within(8))
    assert result.error is None
    assert len(hung) < len(stuck)


def test_small_files_do_not_wait_for_large_ones(s3, behind_proxy):
    courier = behind_proxy(s3, lambda method, path: "hang" if "large" in path else None)
    tasks = [Task("put", f"{s3.uri}/large-{n}", data=bytes(MIB + 1)) for n in range(20)]
    retries = []
    tasks.append(Task("put", f"{s3.uri}/small", data=b"x"))
    courier.run(tasks, until(s3.names), lambda task, error: retries.append(error))
    assert s3.names() == ["small"]
    assert retries == []


def test_an_abandoned_multipart_upload_is_aborted(s3, behind_proxy):
    courier = behind_proxy(s3, lambda method, path: 503 if "partNumber" in path else None)
    task = Task("put", f"{s3.uri}/big", data=bytes(9 * MIB))
    [result] = courier.run([task], until(s3.unfinished_uploads))
    assert result.error
    wait_for(lambda: not s3.unfinished_uploads())
    assert s3.names() == []


def test_background_work_has_only_a_few_tries(s3, behind_proxy):
    done = queue.SimpleQueue()
    behind_proxy(s3, in_turn(500, 500, 503)).start([Task("probe", s3.uri)], done.put)
    [result] = done.get(timeout=60)
    assert "HTTP 503" in result.error


@pytest.mark.parametrize(("action", "left"), [("delete", []), ("put", [b"new"])])
def test_a_run_does_not_overtake_a_background_put(s3, behind_proxy, within, action, left):
    arrived, overtaken, forwarded = threading.Event(), threading.Event(), threading.Event()

    def fault(method, path):
        if not arrived.is_set():
            arrived.set()
            # Time enough for a run that does not wait to show itself.
            overtaken.wait(0.5)
            forwarded.set()
        elif not forwarded.is_set():
            overtaken.set()

    courier = behind_proxy(s3, fault)
    uri = f"{s3.uri}/progress.json"
    courier.start([Task("put", uri, data=b"old")], lambda results: None)
    assert arrived.wait(60)
    [result] = courier.run([Task(action, uri, data=b"new")], within())
    assert result.error is None
    assert not overtaken.is_set()
    assert [s3.read(name) for name in s3.names()] == left


def test_an_abandoned_put_stops_only_while_it_has_bytes_to_send():
    task = Task("put", "s3://bucket/a", data=b"old")
    transfer = Transfer(task, index=0, number=1, is_large=False, is_urgent=False)
    unsent, sent = Source(b"old", 0, 3, transfer), Source(b"old", 0, 3, transfer)
    assert sent.read() == b"old"
    transfer.abandoned.set()
    assert sent.read() == b""
    with pytest.raises(StoreError, match="abandoned"):
        unsent.read()


def test_a_run_drops_background_tasks_that_have_not_begun(s3, behind_proxy, within):
    begun, release, done = threading.Event(), threading.Event(), queue.SimpleQueue()

    def fault(method, path):
        if "background" in path:
            begun.set()
            release.wait(60)

    courier = behind_proxy(s3, fault)
    courier.start([Task("put", f"{s3.uri}/background-{n}", data=b"") for n in range(30)], done.put)
    assert begun.wait(60)
    [result] = courier.run([Task("put", f"{s3.uri}/urgent", data=b"")], within())
    release.set()
    background = done.get(timeout=60)
    errors = [result.error for result in background]
    assert result.error is None
    assert errors[0] is None
    assert background[-1].was_dropped
    assert len(s3.names()) == errors.count(None) + 1


def test_nothing_is_tried_after_the_deadline(folder, new_courier):
    [result] = new_courier().run([Task("put", f"{folder.uri}/a", data=b"")], time.monotonic)
    assert "deadline" in result.error
    assert folder.names() == []
