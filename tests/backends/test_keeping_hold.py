"""Slow submits, expiry and stored handles, where they need no engine to show them."""

import base64
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from job_wrapper.backends import find_backend
from job_wrapper.backends.anyscale import backend as anyscale
from job_wrapper.backends.contract import UntrustedHandle
from job_wrapper.record.parts import JobRef
from job_wrapper.runner import job_control
from job_wrapper.runner.expiry import expiry_warnings
from job_wrapper.runner.session import Reporter, Session
from support.kubernetes_jobs import make_job

HERE, ELSEWHERE = "http://127.0.0.1:1", "http://127.0.0.1:2"


class SlowPlatform(BaseHTTPRequestHandler):
    """It makes the job only after a first stop has missed it, and answers once it is stopped."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.authorization = self.headers["Authorization"]
        server, path = self.server, self.path.partition("?")[0].rstrip("/")
        if self.command == "POST" and path.endswith("/jobs"):
            server.asked.set()
            server.missed.wait(30)
            server.made.set()
            server.stopped.wait(30)
        elif self.command == "DELETE" or path.endswith("/stop"):
            (server.stopped if server.made.is_set() else server.missed).set()
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a", "uid": "1"}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(job | {"items": []}).encode())

    do_GET = do_POST = do_DELETE = answer


@pytest.fixture
def job(tmp_path):
    (folder := tmp_path / "work").mkdir()
    return make_job(folder, "true", {"image": "app:1"})


@pytest.fixture
def platform(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowPlatform) as server:
        for name in ("asked", "missed", "made", "stopped"):
            setattr(server, name, threading.Event())
        url = f"http://127.0.0.1:{server.server_port}"
        kubeconfig = {
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": url}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setenv("RAY_API_SERVER_ADDRESS", url)
        monkeypatch.setenv("RAY_AUTH_TOKEN", "made-up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["ray", "kubernetes"])
def test_a_cancel_stops_a_job_whose_submit_has_not_answered(platform, job, monkeypatch, name):
    monkeypatch.setattr(job_control, "_REPEAT_SECONDS", 0.01)
    backend, session = find_backend(name)(None), Session(Reporter())
    ref = JobRef(name, None, backend.handle(job), 100)
    control = job_control.JobControl(backend, ref, session, print, is_submitted=False)

    with ThreadPoolExecutor() as pool, session.stopping_with(control.stop_for_cancel):
        submit = pool.submit(control.submit, job)
        assert platform.asked.wait(30)
        session.cancel(signal.SIGTERM)
        assert platform.stopped.wait(10)
        submit.result()


@pytest.mark.parametrize(("token", "scheme"), [("made-up", "Bearer"), ("", "Basic")])
def test_a_login_in_netrc_does_not_replace_rays_token(
    platform, job, tmp_path, monkeypatch, token, scheme
):
    (netrc := tmp_path / "netrc").write_text("default login me password made-up-for-another\n")
    (empty := tmp_path / "token").touch()
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(empty))
    backend = find_backend("ray")(None)

    backend.cancel(backend.handle(job))

    assert platform.authorization.split()[0] == scheme


@pytest.mark.parametrize("source", ["RAY_AUTH_TOKEN", "RAY_JOB_HEADERS", "RAY_AUTH_TOKEN_PATH"])
def test_rays_token_draws_a_warning_unless_its_file_can_renew_it(
    job, tmp_path, monkeypatch, source
):
    token = f"head.{base64.urlsafe_b64encode(json.dumps({'exp': 1}).encode()).decode()}.x"
    (file := tmp_path / "token").write_text(token)
    values = {
        "RAY_AUTH_TOKEN": token,
        "RAY_JOB_HEADERS": json.dumps({"Authorization": f"Bearer {token}"}),
        "RAY_AUTH_TOKEN_PATH": str(file),
    }
    for name, value in values.items():
        monkeypatch.setenv(name, value if name == source else "")
    backend, is_renewed = find_backend("ray")(HERE), source == "RAY_AUTH_TOKEN_PATH"

    said = " ".join(expiry_warnings(backend, JobRef("ray", HERE, {}, 100), job))

    assert backend.credentials_expiry({}) == (None if is_renewed else 1)
    assert ("credentials for ray have expired" in said) != is_renewed


def test_a_stored_handle_takes_rays_token_only_to_the_users_address(job):
    backend = find_backend("ray")(HERE)
    stored = backend.handle(job)

    assert backend.checked_handle(stored | {"id": "production"}, job.run_id) == stored
    with pytest.raises(UntrustedHandle, match="--address"):
        backend.checked_handle(stored | {"address": ELSEWHERE}, job.run_id)


def test_a_stored_handle_takes_anyscales_token_only_to_the_users_host(monkeypatch):
    monkeypatch.setattr(anyscale, "default_host", lambda: HERE)
    stored = {"host": HERE, "name": "sample-7", "run_id": "7", "has_bucket": True}
    check = anyscale.AnyscaleBackend(None).checked_handle

    assert check(stored | {"id": "prodjob_production"}, "7") == stored
    with pytest.raises(UntrustedHandle, match="ANYSCALE_HOST"):
        check(stored | {"host": ELSEWHERE}, "7")
    with pytest.raises(ValueError, match="another job"):
        check(stored | {"name": "production"}, "7")
