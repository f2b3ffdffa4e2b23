"""What needs no cluster: the objects that would be sent, bad input, and resuming a log."""

import base64
import contextlib
import json
import os
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from job_wrapper.backends import CredentialsRefused, Fault, UnconfirmedSubmit
from job_wrapper.backends.kit import Kit
from job_wrapper.backends.kubernetes import pod_spec, pod_state
from job_wrapper.backends.kubernetes.api import Api
from job_wrapper.backends.kubernetes.backend import KubernetesBackend
from job_wrapper.backends.kubernetes.cluster import name_for
from job_wrapper.backends.kubernetes.logs import Position
from job_wrapper.backends.kubernetes.service import KubernetesService
from job_wrapper.backends.kubernetes.service_objects import main_object
from job_wrapper.backends.services import Deployment
from job_wrapper.errors import Refusal
from job_wrapper.suite.schema.stage import Service
from support.kubernetes_jobs import make_job

IMAGE = {"image": "app:1"}
MODEL = "apiVersion: a.example.com/v1\nkind: Model\nmetadata: {name: m}\n"


def test_the_job_has_our_safeguards_and_the_users_template(shell):
    suite = """
    - name: Train_2
      run: {script: python train.py, timeout: 100, grace: 10, env: [HF_TOKEN]}
      kubernetes:
        image: app:1
        namespace: ml
        resources: {limits: {cpu: 0.5, nvidia.com/gpu: 1}}
        pod_template:
          metadata: {labels: {team: "7"}}
          spec:
            hostIPC: true
            volumes: [{name: keys, secret: {secretName: k, defaultMode: 0400}}]
            containers:
              - name: trainer
                env: [{name: A, value: b}]
                resources: {limits: {cpu: 2, memory: 1Gi}}
    """
    (shell.dir / "release_tests.yaml").write_text(textwrap.dedent(suite))

    flags = ("--backend", "kubernetes", "--dry-run", "--json", "--start-timeout", 60)
    ran = shell("test", *flags, env={"HF_TOKEN": "made-up-token"})

    assert ran.code == 0, ran.stderr
    request = ran.objects[0]["request"]
    job, pod = request["job"]["spec"], request["job"]["spec"]["template"]["spec"]
    assert (request["namespace"], job["backoffLimit"], pod["restartPolicy"]) == ("ml", 0, "Never")
    assert job["activeDeadlineSeconds"] > 60 + 100 + 10
    assert job["ttlSecondsAfterFinished"] == 24 * 3600
    assert (pod["terminationGracePeriodSeconds"], pod["hostIPC"]) == (35, True)
    assert pod["volumes"][-1] == {"name": "keys", "secret": {"secretName": "k", "defaultMode": 256}}
    assert job["template"]["metadata"]["labels"]["team"] == "7"
    [container] = pod["containers"]
    assert [variable["name"] for variable in container["env"]] == ["HF_TOKEN", "A"]
    assert container["resources"]["limits"] == {
        "cpu": "0.5",
        "memory": "1Gi",
        "nvidia.com/gpu": "1",
    }
    assert {text for each in request["secrets"] for text in each["data"].values()} == {"***"}


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({}, "`kubernetes.image` is missing"),
        ({"namespace": "ML"}, "must be at most 63 of a-z"),
        ({"resources": {"limits": {"memory": "4GB"}}}, "is not a quantity"),
        ({"remote_dir": "app"}, "must start with /"),
        ({"pod_template": {"nodeSelector": {}}}, "takes the mappings `metadata` and `spec`"),
        ({"pod_template": {"spec": {"containers": [{}, {}]}}}, "a sidecar goes in"),
        ({"pod_template": {"spec": {"containers": [{"args": []}]}}}, "cannot set `args`"),
        ({"pod_template": {"spec": {"containers": [{"image": {}}]}}}, "only a reference"),
        (IMAGE | {"pod_template": {"spec": {"terminationGracePeriodSeconds": 3}}}, "30 or more"),
    ],
)
def test_a_bad_section_is_refused(tmp_path, section, words):
    with pytest.raises(Refusal, match=words):
        KubernetesBackend(None).render(make_job(tmp_path, "true", section))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"A_TOKEN": "x" * (128 << 10)}, "A_TOKEN is longer than"),
        ({f"A{n}_TOKEN": "x" * 120_000 for n in range(9)}, "more than a Secret's"),
        ({"A/TOKEN": "made-up-token"}, "cannot pass on a variable named"),
    ],
)
def test_variables_that_do_not_fit_are_refused(variables, words):
    with pytest.raises(Refusal, match=words):
        pod_spec.Payload("name", "id", Kit({}, variables))


def test_a_folder_that_does_not_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pod_spec, "MOST_KIT_BYTES", 1 << 20)
    (tmp_path / "weights.bin").write_bytes(os.urandom(1 << 20))

    with pytest.raises(Refusal, match=r"set `kubernetes\.remote_dir`"):
        KubernetesBackend(None).render(make_job(tmp_path, "true", IMAGE))


@pytest.mark.parametrize(
    ("title", "stem"), [("7B Model_x", "b-model-x"), ("日本", "test"), ("a" * 14 + ".b", "a" * 14)]
)
def test_any_title_gives_a_legal_name(title, stem):
    assert name_for(title, "1-f") == f"{stem}-1-f"


@pytest.mark.parametrize(
    ("kubeconfig", "context", "words"),
    [
        (None, None, "there is no kubeconfig at .*; set KUBECONFIG"),
        ("[]", None, "cannot be used"),
        ("users: [{token: made-up-token", None, "cannot be used: expected"),
        ("contexts: [{name: a}]\nclusters: []\nusers: []", None, "no current context; it has: a"),
        ("contexts: [{name: a}]\nclusters: []\nusers: []", "b", "no context 'b'; it has: a"),
    ],
)
def test_a_bad_kubeconfig_says_what_to_set(tmp_path, monkeypatch, kubeconfig, context, words):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    if kubeconfig is not None:
        (tmp_path / "config").write_text(kubeconfig)

    with pytest.raises(Refusal, match=words) as refused:
        KubernetesBackend(context).handle(make_job(tmp_path, "true", IMAGE))
    assert "made-up-token" not in str(refused.value)


def write_kubeconfig(path, server="http://127.0.0.1:1", user=None):
    name = path.name
    config = {
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": {"server": server}}],
        "users": [{"name": name, "user": user or {"token": "made-up-token"}}],
    }
    path.write_text(json.dumps(config))
    return str(path)


@contextlib.contextmanager
def serving(handler, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_of_several_kubeconfigs_the_first_chooses_the_cluster(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    paths = [write_kubeconfig(tmp_path / name) for name in ("staging", "production")]
    monkeypatch.setenv("KUBECONFIG", ":".join([str(tmp_path / "empty"), *paths]))

    assert KubernetesBackend(None).handle(make_job(tmp_path, "true", IMAGE))["context"] == "staging"


def test_a_token_that_cannot_be_renewed_is_refused(tmp_path, monkeypatch):
    """It has expired when it comes, so the first request runs the command again."""
    answer = {"credential": {"access_token": "made-up", "token_expiry": "2000-01-01T00:00:00Z"}}
    (login := tmp_path / "login").write_text(f"#!/bin/sh\necho '{json.dumps(answer)}'; rm $0")
    login.chmod(0o700)
    keys = {"token-key": "{.credential.access_token}", "expiry-key": "{.credential.token_expiry}"}
    user = {"auth-provider": {"name": "gcp", "config": {"cmd-path": str(login), **keys}}}
    monkeypatch.setenv("KUBECONFIG", write_kubeconfig(tmp_path / "config", user=user))

    with pytest.raises(CredentialsRefused, match="could not be renewed"):
        Api(None).get("/version")


def test_a_secret_that_loses_a_race_for_the_quota_is_not_taken_to_exist(tmp_path, monkeypatch):
    """One API server does not race with itself, so this stands in for several."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            answer = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer["metadata"]["uid"] = "1"
            if is_late := answer["kind"] == "Secret":
                answer = {"reason": "Conflict", "message": "resourcequotas: has been modified"}
            self.send_response(409 if is_late else 201)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with serving(Handler, monkeypatch) as url:
        monkeypatch.setenv("KUBECONFIG", write_kubeconfig(tmp_path / "config", url))
        job, backend = make_job(tmp_path, "true", IMAGE), KubernetesBackend(None)
        with pytest.raises(UnconfirmedSubmit, match="409: resourcequotas"):
            backend.submit(job, backend.handle(job))

    with pytest.raises(Fault, match="cannot reach") as raised:
        backend.submit(job, backend.handle(job))
    assert not isinstance(raised.value, UnconfirmedSubmit)


@pytest.mark.parametrize("source", ["token", "tokenFile", "exec"])
def test_a_refused_token_is_replaced_by_the_one_that_its_source_has_now(
    tmp_path, monkeypatch, source
):
    valid = ["first"]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(
                200 if self.headers["Authorization"] == f"Bearer {valid[0]}" else 401
            )
            self.end_headers()
            self.wfile.write(b'{"message": "an answer"}')

    def issue(token):
        version, file = "client.authentication.k8s.io/v1", tmp_path / "token"
        printed = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        file.write_text(json.dumps(printed) if source == "exec" else token)
        plugin = {"apiVersion": version, "command": "cat", "args": [str(file)]}
        user = {source: {"token": token, "tokenFile": str(file), "exec": plugin}[source]}
        monkeypatch.setenv("KUBECONFIG", write_kubeconfig(tmp_path / "config", url, user))

    with serving(Handler, monkeypatch) as url:
        issue("first")
        api = Api(None)
        assert api.get("/version")
        valid[0] = "second"
        with pytest.raises(CredentialsRefused):
            api.get("/version")
        issue("second")
        assert api.get("/version")


def test_only_a_token_that_nothing_renews_has_a_known_expiry(tmp_path, monkeypatch):
    token = f"head.{base64.urlsafe_b64encode(json.dumps({'exp': 1900000000}).encode()).decode()}.x"
    (tmp_path / "token").write_text(token)
    expiries = []
    for user in ({"token": token}, {"tokenFile": str(tmp_path / "token")}, {"token": "opaque"}):
        monkeypatch.setenv("KUBECONFIG", write_kubeconfig(tmp_path / "config", user=user))
        backend = KubernetesBackend(None)
        expiries.append(
            backend.credentials_expiry(backend.handle(make_job(tmp_path, "true", IMAGE)))
        )

    assert expiries == [1900000000, None, None]


def test_a_stored_handle_leads_only_to_its_runs_job_on_a_server_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", write_kubeconfig(tmp_path / "on-the-agent"))
    stored = KubernetesBackend(None).handle(job := make_job(tmp_path, "true", IMAGE))
    monkeypatch.setenv("KUBECONFIG", write_kubeconfig(tmp_path / "mine"))

    def check(**changes):
        return KubernetesBackend(None).checked_handle(stored | changes, job.run_id)

    assert check() == stored | {"context": "mine"}
    with pytest.raises(Refusal, match="--address"):
        check(server="http://127.0.0.1:2")
    for changes in ({"name": "database"}, {"run_id": "another"}, {"namespace": "a/secrets/b"}):
        with pytest.raises(ValueError, match="another job"):
            check(**changes)


SPOT = "cloud.google.com/gke-spot"
ON_SPOT = {"matchExpressions": [{"key": SPOT, "operator": "In", "values": ["true"]}]}
NOT_ON_SPOT = {"matchExpressions": [{"key": SPOT, "operator": "NotIn", "values": ["true"]}]}


def requiring(term):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": required}}


@pytest.mark.parametrize(
    ("spec", "safe_to_evict"),
    [
        ({}, "false"),
        ({"nodeSelector": {SPOT: "true"}}, None),
        ({"nodeSelector": {"cloud.google.com/compute-class": "autopilot-spot"}}, None),
        (requiring(ON_SPOT), None),
        (requiring(NOT_ON_SPOT), "false"),
    ],
)
def test_a_pod_that_asks_gke_for_spot_does_not_forbid_eviction(tmp_path, spec, safe_to_evict):
    job = make_job(tmp_path, "true", IMAGE | {"pod_template": {"spec": spec}})
    payload = pod_spec.Payload("a", job.run_id, Kit({}, {}))

    pod = pod_spec.pod_template(job, payload, "app:1", {}, {})

    annotations = pod["metadata"]["annotations"]
    assert annotations.get("cluster-autoscaler.kubernetes.io/safe-to-evict") == safe_to_evict


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes.client", None)

    with pytest.raises(Refusal, match="the `kubernetes` extra"):
        KubernetesBackend(None).handle(make_job(tmp_path, "true", IMAGE))


def test_an_oom_kill_with_no_limit_is_the_nodes_fault():
    state = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    spec = {"nodeName": "small", "containers": [{"name": "workload"}]}
    status = {"containerStatuses": [{"name": "workload", "state": state}]}

    fault = pod_state.oom_kill({"metadata": {}, "spec": spec, "status": status})

    assert fault.code == 19
    assert "node small ran out" in str(fault)


def render_service(folder, service, variables=None):
    job = make_job(folder, "true", IMAGE, variables)
    return KubernetesService(None).render(Deployment("web", Service.model_validate(service), job))


def test_an_images_own_command_gets_its_variables_as_written(tmp_path):
    variables = {"PRICE": "$(HOME) $$", "API_TOKEN": "made-up-token"}

    request = render_service(tmp_path, {"image": "server:1", "port": 9000}, variables)

    [container] = request["objects"][0]["spec"]["template"]["spec"]["containers"]
    assert (container["image"], container.get("command")) == ("server:1", None)
    values = {each["name"]: each.get("value") for each in container["env"]}
    assert values == {"API_TOKEN": None, "PRICE": "$$(HOME) $$$$", "PORT": "9000"}
    assert container["readinessProbe"]["tcpSocket"] == {"port": 9000}
    assert "made-up-token" not in json.dumps(request)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ("", "holds nothing that serves"),
        ("- 1", "each document needs"),
        (f"{MODEL}---\n{MODEL}", "holds Model m twice"),
        (f"{MODEL}---\na: [", "line [56], once rendered"),
        (MODEL.replace("name: m", "name: ../m"), "`metadata.name` is missing or is not a name"),
        (MODEL.replace("name: m", "name: m, namespace: other"), "names a namespace"),
        (MODEL + "spec: {{ nmae }}", "'nmae' is undefined"),
        (MODEL + "spec: {{ env.API_TOKEN }}", "API_TOKEN"),
        (MODEL + "spec: {{ name.__class__ }}", "unsafe"),
    ],
)
def test_a_bad_manifest_is_refused(tmp_path, manifest, words):
    (tmp_path / "m.yaml").write_text(manifest)

    with pytest.raises(Refusal, match=rf"manifest \S*m\.yaml: .*{words}"):
        render_service(tmp_path, {"manifest": "m.yaml"}, {"API_TOKEN": "made-up-token"})


def test_a_custom_kind_is_not_taken_for_its_built_in_namesake(tmp_path):
    kinds = ("kind: Service", "kind: Job")
    (tmp_path / "m.yaml").write_text("---\n".join(MODEL.replace("kind: Model", k) for k in kinds))

    objects = render_service(tmp_path, {"manifest": "m.yaml"})["objects"]

    assert main_object(objects)["kind"] == "Service"
    assert "spec" not in objects[1]


def test_a_log_resumes_from_a_break_at_any_byte():
    lines = [
        (b"2025-01-01T01:00:00.900000000+01:00 ", b"same\n"),
        (b"2025-01-01T01:00:01.100000000+01:00 ", b"same\n"),
        (b"2025-01-01T01:00:01.200000000+01:00 ", b"same\n"),
        (b"2025-01-01T01:00:01.200000000+01:00 ", b"\n"),
        (b"2025-01-01T01:00:01.200000000+01:00 ", b"2025-01-01T00:00:09Z \xff\rbar\n"),
        (b"2025-01-01T01:00:02.000000000+01:00 ", b"no end"),
    ]
    starts = {
        None: 0,
        "2025-01-01T00:00:00Z": 0,
        "2025-01-01T00:00:01Z": 1,
        "2025-01-01T00:00:02Z": 5,
    }
    whole = b"".join(map(b"".join, lines))
    for cut in range(len(whole) + 1):
        position = Position()
        first = b"".join(position.unseen_in(whole[n : n + 1] for n in range(cut)))
        again = b"".join(map(b"".join, lines[starts[position.since.get("sinceTime")] :]))
        second = b"".join(position.unseen_in(iter([b"the end of a long line\n", again])))
        assert first + second == b"".join(text for _, text in lines), cut
