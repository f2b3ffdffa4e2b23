"""Google's credentials: none, a user's, and a CI identity's that expire while they are in use."""

import json
import urllib.parse
import uuid

import pytest

from support.stores import ProxyHandler, proxy_server
from uploaders import Task
from uploaders.stores.clients import StoreClients
from uploaders.transfer import Transfer


@pytest.fixture
def google_endpoint(gcs, tmp_path):
    """The emulator, reached the way that makes the SDK look for credentials."""
    return {
        "STORAGE_EMULATOR_HOST": None,
        "API_ENDPOINT_OVERRIDE": gcs.url,
        "CLOUDSDK_CONFIG": str(tmp_path),
        "PATH": str(tmp_path),
        "HTTPS_PROXY": "http://127.0.0.1:1",
    }


def test_no_google_credentials(gcs, google_endpoint, new_courier, within):
    [result] = new_courier(google_endpoint).run([Task("probe", gcs.uri)], within(), pytest.fail)
    assert "no credentials" in result.error
    assert "GOOGLE_APPLICATION_CREDENTIALS" in result.error


def test_google_credentials_without_a_project(gcs, google_endpoint, new_courier, within, tmp_path):
    user = dict.fromkeys(["client_id", "client_secret", "refresh_token", "token"], "made-up")
    # A token that is still valid needs no refresh, which would go to Google.
    user |= {"type": "authorized_user", "expiry": "2999-01-01T00:00:00Z"}
    (tmp_path / "user.json").write_text(json.dumps(user))
    courier = new_courier(
        google_endpoint,
        GOOGLE_APPLICATION_CREDENTIALS=str(tmp_path / "user.json"),
    )
    [result] = courier.run([Task("put", f"{gcs.uri}/a", data=b"a")], within(), pytest.fail)
    assert result.error is None
    assert gcs.read("a") == b"a"


class GoogleGate(ProxyHandler):
    """Exchanges the valid identity for a token, as Google's STS does, and checks that token."""

    def answer(self):
        body, identity = self.rfile.read(int(self.headers["Content-Length"])), self.server.identity
        if self.path != "/token":
            if self.headers["Authorization"] == f"Bearer for-{identity}":
                self.forward(body)
            else:
                self.reply_json(401, error={"message": "Invalid Credentials"})
        elif urllib.parse.parse_qs(body.decode())["subject_token"] == [identity]:
            self.reply_json(200, access_token=f"for-{identity}", expires_in=3600)
        else:
            self.reply_json(400, error="invalid_grant", error_description="The token is stale.")

    do_POST = do_PUT = answer

    def do_GET(self):
        self.reply_json(403)

    def reply_json(self, status, **fields):
        body = json.dumps(fields).encode()
        self.reply(status, [("Content-Length", str(len(body)))], body)


@pytest.mark.parametrize("second_file", ["token", "another-token"])
def test_a_renewed_identity_is_picked_up(
    gcs, google_endpoint, use_environment, monkeypatch, tmp_path, second_file
):
    def renew(name):
        server.identity = uuid.uuid4().hex
        (tmp_path / name).write_text(server.identity)
        account = {
            "type": "external_account",
            "audience": "made-up",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{server.url}/token",
            "credential_source": {"file": str(tmp_path / name)},
        }
        (tmp_path / "account.json").write_text(json.dumps(account))

    monkeypatch.setattr("uploaders.stores.clients._REOPEN_SECONDS", 0)
    stores = StoreClients()
    with proxy_server(gcs.url, GoogleGate) as server:
        use_environment(
            google_endpoint,
            API_ENDPOINT_OVERRIDE=server.url,
            GOOGLE_APPLICATION_CREDENTIALS=str(tmp_path / "account.json"),
            DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA="true",
        )
        for name, file in (("a", "token"), ("b", second_file)):
            renew(file)
            task = Task("put", f"{gcs.uri}/{name}", data=b"x")
            stores.perform(Transfer(task, 0, 1, False, False))
    assert gcs.names() == ["a", "b"]
