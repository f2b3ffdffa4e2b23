"""Services on a real cluster. Pods share the node's network, so each test has a port of its own."""

import json
import time
import urllib.request

import pytest

from job_wrapper.backends.kit.log_protocol import summary_in
from job_wrapper.backends.kubernetes.service import KubernetesService
from job_wrapper.backends.services import Deployment
from job_wrapper.errors import Refusal
from job_wrapper.suite.schema.stage import Service
from support import kubernetes_node as node
from support.backends import endings, output_of
from support.kubernetes_cluster import MODEL_SERVERS, pod_template
from support.kubernetes_jobs import make_job
from support.machine import free_port, is_listening, wait_for

pytestmark = [pytest.mark.xdist_group("kubernetes"), pytest.mark.timeout(240)]

MODEL_SERVER = """
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
---
apiVersion: serving.example.com/v1
kind: ModelServer
metadata: {name: {{ name }}}
spec: {model: {{ env.MODEL | tojson }}, replicas: {{ replicas }}, secret: {{ secret }}}
"""
MODELS = f"/apis/{MODEL_SERVERS}/namespaces/default/modelservers"
CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"


@pytest.fixture
def api(engines, monkeypatch):
    target = engines("kubernetes")
    monkeypatch.setenv("KUBECONFIG", target.env["KUBECONFIG"])
    with target.cluster.entered():
        yield target.cluster.api
    wait_for(lambda: not target.live_jobs(), 60)


class Served:
    def __init__(self, folder, service, variables=None, template=None, **keys):
        section = {"image": node.PYTHON_IMAGE, "pod_template": template or pod_template(), **keys}
        job = make_job(folder, service.get("script", "true"), section, variables)
        self.deployment = Deployment("deploy", Service.model_validate(service), job)
        self.host = KubernetesService(None)
        self.handle = self.host.handle(self.deployment)
        self.saved = json.dumps(self.handle)
        self._log = b""

    def deploy(self):
        self.handle = self.host.deploy(self.deployment, self.handle)
        return self

    def status(self):
        return self.host.status(self.handle)

    def wait_for(self, holds):
        def look():
            time.sleep(0.1)  # to spare the API server
            status = self.status()
            assert holds(status) or not status.has_died, status
            return holds(status) and status

        return wait_for(look, 90)

    def log(self):
        self._log += self.host.logs(self.handle)
        return self._log.decode()

    def tear_down_from_the_saved_handle(self):
        host, handle = KubernetesService(None), json.loads(self.saved)
        for _ in range(2):
            host.teardown(handle)
        wait_for(lambda: time.sleep(0.1) or host.is_gone(handle), 60)


@pytest.fixture
def serve(api, tmp_path):
    served = []

    def make(*arguments, **keys):
        served.append(Served(tmp_path, *arguments, **keys))
        return served[-1]

    yield make
    for each in served:
        each.host.teardown(each.handle)


def test_a_staged_test_deploys_stresses_and_tears_down(user_of, api):
    user, port = user_of("kubernetes"), free_port()
    service = {"script": "python3 -m http.server $PORT", "port": port, "ready": "/model.txt"}
    stages = [
        {"name": "make", "backend": "local", "script": "date >model.txt", "outputs": ["model.txt"]},
        {"name": "deploy", "service": service | {"url": "http://127.0.0.1:{{ port }}"}},
        {
            "name": "load",
            "stress": {"service": "deploy", "path": "/model.txt", "requests": 5},
            "expect": {"failed": {"max": 0}},
        },
    ]
    test = {"name": "serve", "backend": "kubernetes", "stages": stages, **user.target.keys}
    (user.shell.dir / "release_tests.yaml").write_text(json.dumps([test]))

    ran = user("test")

    assert endings(user.shell)["serve"][:2] == ("success", 0), output_of(ran)
    assert "GET /model.txt" in output_of(ran)
    assert [each["state"] for each in user("services", "--json").objects] == ["torn_down"]
    assert not is_listening(port)


def test_a_script_is_probed_serves_and_is_torn_down(serve, api, tmp_path):
    (tmp_path / "model.txt").write_text("from an earlier stage")
    port = free_port()
    script = 'echo "the token is $API_TOKEN"; exec python3 -m http.server $PORT'
    keys = {"script": script, "port": port, "ready": "/model.txt"}
    served = serve(keys, {"API_TOKEN": "made-up-token"}, service_type="LoadBalancer")
    assert served.host.is_gone(served.handle)
    served.deploy().deploy()
    name = served.handle["name"]

    served.wait_for(lambda status: "has no address" in status.message)
    balancer = {"status": {"loadBalancer": {"ingress": [{"ip": "127.0.0.1"}]}}}
    api.patch(f"/api/v1/namespaces/default/services/{name}/status", balancer)
    status = served.wait_for(lambda status: status.is_ready)

    with urllib.request.urlopen(f"{status.url}/model.txt") as answer:
        assert answer.read() == b"from an earlier stage"
    wait_for(lambda: "the token is ***" in served.log())
    assert not served.host.is_gone(served.handle)
    served.tear_down_from_the_saved_handle()
    summary = summary_in(served.log().encode(), served.handle["run_id"])  # Its pod has gone.
    assert (summary.outcome, summary.signal) == ("cancelled", "SIGTERM")
    assert not is_listening(port)
    assert served.status().has_died


def test_a_service_that_is_not_ready_says_why(serve):
    unwell = serve({"script": "python3 -m http.server $PORT", "port": free_port(), "ready": "/no"})
    dead = serve({"script": "echo no such model; exit 3", "port": free_port()})
    unpulled = serve({"image": "localhost/absent:1", "port": free_port()})
    homeless = serve({"script": "true"}, resources={"requests": {"cpu": 9000}})
    for served in (unwell, dead, unpulled, homeless):
        served.deploy()

    assert "exited 3" in dead.wait_for(lambda status: status.has_died).message
    dead.tear_down_from_the_saved_handle()
    assert "no such model" in dead.log()
    assert "absent:1 cannot be pulled" in unpulled.wait_for(lambda status: status.has_died).message
    assert not homeless.wait_for(lambda status: "Insufficient cpu" in status.message).is_ready
    assert not unwell.wait_for(lambda status: "statuscode: 404" in status.message).is_ready


def test_a_manifests_deployment_serves_and_expires_when_kept(serve, tmp_path):
    (tmp_path / "web.yaml").write_text("""
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ name }}, namespace: {{ namespace }}}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      hostNetwork: true
      terminationGracePeriodSeconds: 1
      containers:
        - {name: web, image: {{ image }}, command: [httpd, -fvp, "{{ port }}", -h, /etc]}
""")
    port = free_port()
    keys = {"manifest": "web.yaml", "image": node.BARE_IMAGE, "port": port, "ready": "/hosts"}
    served = serve(keys | {"url": "http://127.0.0.1:{{ port }}/"}).deploy()

    assert served.wait_for(lambda status: status.is_ready).url == f"http://127.0.0.1:{port}"
    wait_for(lambda: "response:200" in served.log())

    served.host.keep(served.handle, 1)
    wait_for(lambda: time.sleep(0.1) or served.host.is_gone(served.handle), 60)
    assert not is_listening(port)


def test_a_custom_resource_is_ready_by_its_condition(serve, api, tmp_path, monkeypatch):
    monkeypatch.setattr("job_wrapper.backends.kubernetes.service._RENEWAL_SECONDS", 0.1)
    (tmp_path / "model.yaml").write_text(MODEL_SERVER)
    variables = {"MODEL": 's3://a: "b"\n---\n{{ c }}', "API_TOKEN": "made-up-token"}
    served = serve({"manifest": "model.yaml", "ready_condition": "Loaded"}, variables).deploy()
    name = served.handle["name"]

    def report(**status):
        api.patch(f"{MODELS}/{name}/status", {"status": status})
        return served.status()

    spec = {"model": variables["MODEL"], "replicas": 1, "secret": f"{name}-variables"}
    assert api.get(f"{MODELS}/{name}")["spec"] == spec
    assert api.get(f"/api/v1/namespaces/default/secrets/{spec['secret']}")
    assert served.status().message == f"the ModelServer {name} is not Loaded"
    waiting = {"type": "Loaded", "status": "False", "message": "downloading"}
    assert report(conditions=[waiting]).message.endswith("is not Loaded: downloading")
    ready = report(conditions=[waiting | {"status": "True"}], url="http://model.example.com/")
    assert (ready.is_ready, ready.url) == (True, "http://model.example.com")
    failure = {"transitionStatus": "BlockedByFailedLoad", "lastFailureInfo": {"message": "corrupt"}}
    dead = report(modelStatus=failure)
    assert (dead.has_died, dead.message) == (True, "the model did not load: corrupt")

    owner = f"/apis/batch/v1/namespaces/default/jobs/{name}"
    wait_for(lambda: api.get(owner)["spec"]["ttlSecondsAfterFinished"] > 3600)  # it is renewed
    served.tear_down_from_the_saved_handle()
    assert not api.find(MODELS)
    assert not api.get(f"{CONFIG_MAPS}/settings")


def test_somebody_elses_object_is_refused_and_left_alone(serve, api, tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL_SERVER.replace("settings", "theirs"))
    api.create(CONFIG_MAPS, {"metadata": {"name": "theirs"}})
    served = serve({"manifest": "model.yaml"}, {"MODEL": "m"})

    with pytest.raises(Refusal, match="already has a ConfigMap named theirs"):
        served.deploy()

    served.tear_down_from_the_saved_handle()
    assert "deletionTimestamp" not in api.get(f"{CONFIG_MAPS}/theirs")["metadata"]


def test_a_kind_that_the_cluster_lacks_is_refused_before_anything_is_made(serve, tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL_SERVER.replace("example.com", "example.org"))
    served = serve({"manifest": "model.yaml"}, {"MODEL": "m"})

    with pytest.raises(Refusal, match=r"no ModelServer of serving\.example\.org/v1"):
        served.deploy()

    assert served.host.is_gone(served.handle)
