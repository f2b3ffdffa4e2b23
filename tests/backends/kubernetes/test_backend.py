"""Jobs on a real cluster, beyond the contract. Tests that can share a run do, to save time."""

import contextlib
import hashlib
import os
import re
import select
import socket
import socketserver
import threading
from pathlib import Path

import pytest

from job_wrapper.backends import JobState
from job_wrapper.backends.kubernetes.backend import KubernetesBackend
from job_wrapper.errors import Refusal
from support import kubernetes_node as node
from support.backends import assert_endings, endings, output_of
from support.kubernetes_cluster import pod_template
from support.kubernetes_jobs import make_job, pod_named, write_tests
from support.machine import wait_for

pytestmark = [pytest.mark.xdist_group("kubernetes"), pytest.mark.timeout(240)]

TICK_ON = "set +x; for ((i = 1; i < 2000; i++)); do echo tick $i; sleep 0.05; done"


@pytest.fixture
def user(user_of, monkeypatch):
    user = user_of("kubernetes")
    monkeypatch.setenv("KUBECONFIG", user.target.env["KUBECONFIG"])
    with user.target.cluster.entered():
        yield user
    wait_for(lambda: not user.target.live_jobs(), 60)


@pytest.fixture
def api(user):
    return user.target.cluster.api


def section(image=node.PYTHON_IMAGE, container=None, keys=None, **spec):
    template = pod_template(**spec)
    template["spec"]["containers"][0] |= container or {}
    return {"image": image, "pod_template": template, **(keys or {})}


def in_new_namespace(user, **labels):
    namespace = user.target.cluster.new_namespace(**labels)
    user.target.admit_user(namespace)
    return namespace


def test_each_pod_that_cannot_start_says_why(user):
    strict = in_new_namespace(user, **{"pod-security.kubernetes.io/enforce": "baseline"})
    no_registry = user.target.env["AWS_ENDPOINT_URL"].removeprefix("http://")
    failing = {"name": "fetch", "image": node.BARE_IMAGE, "command": ["sh", "-c", "exit 5"]}
    unknown = {"envFrom": [{"secretRef": {"name": "absent"}}]}
    sections = {
        "unpulled": section(f"{no_registry}/app:1", {"imagePullPolicy": "Always"}),
        "no python": section(node.BARE_IMAGE, {"volumeMounts": []}),
        "no shell": section(container={"volumeMounts": []}),
        "no secret": section(container=unknown),
        "init": section(initContainers=[failing]),
        "misspelt": section(nodeSelectr={"a": "b"}),
        "forbidden": section(keys={"namespace": strict}),
        "no rights": section(keys={"namespace": "kube-system"}),
    }
    write_tests(user.shell, {name: ("true", each) for name, each in sections.items()})

    user("test", "--jobs", len(sections))

    assert_endings(
        user.shell,
        {
            "unpulled": ("not_started", 14, "app:1 cannot be pulled: .*ImagePull.*resolve"),
            "no python": ("not_started", 17, "needs Python 3.10"),
            "no shell": ("not_started", 17, 'cannot start: StartError.*"sh"'),
            "no secret": ("not_started", 17, 'secret "absent" not found'),
            "init": ("not_started", 17, "init container fetch exited 5"),
            "misspelt": ("not_started", 11, "unknown field .*nodeSelectr"),
            "forbidden": ("not_started", 11, "violates PodSecurity"),
            "no rights": ("not_started", 12, 'cannot create resource "jobs"'),
        },
    )


def test_a_pod_with_no_room_waits_and_says_for_what(user, api):
    full = in_new_namespace(user)
    quotas = f"/api/v1/namespaces/{full}/resourcequotas"
    api.create(quotas, {"metadata": {"name": "q"}, "spec": {"hard": {"pods": "0"}}})
    wait_for(lambda: api.get(f"{quotas}/q")["status"])
    huge = section(keys={"resources": {"requests": {"cpu": 9000}}})
    write_tests(
        user.shell, {"huge": ("true", huge), "quota": ("true", section() | {"namespace": full})}
    )

    user("test", "--jobs", 2, "--start-timeout", 6)

    assert_endings(
        user.shell,
        {
            "huge": ("not_started", 32, "unschedulable: .*Insufficient cpu"),
            "quota": ("not_started", 32, "exceeded quota: q"),
        },
    )


def test_each_pod_that_the_cluster_ends_says_why(user, api):
    """No scheduler takes the pods whose ending this node cannot bring about, and we write it."""
    limit = {"resources": {"limits": {"memory": "64Mi"}}}
    sections = {
        "drained": section(),
        "deleted": section(),
        "greedy": section(keys=limit, schedulerName="nobody"),
        "pressed": section(schedulerName="nobody"),
    }
    write_tests(user.shell, {name: (TICK_ON, each) for name, each in sections.items()})
    started = user.start("test", "--jobs", len(sections))

    state = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    container = {"name": "workload", "image": node.PYTHON_IMAGE, "state": state}
    killed = {"phase": "Failed", "containerStatuses": [container]}
    api.patch(f"{pod_named(api, 'greedy')}/status", {"status": killed})
    api.patch(
        f"{pod_named(api, 'pressed')}/status",
        {"status": {"phase": "Failed", "reason": "Evicted", "message": "The node was low on disk"}},
    )
    wait_for(lambda: len(re.findall(r"(?m)tick 2$", output_of(started.so_far()))) == 2, 90)
    drained = pod_named(api, "drained")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
    api.create(f"{drained}/eviction", eviction | {"metadata": {"name": drained.rpartition("/")[2]}})
    api.delete(pod_named(api, "deleted"))
    signals = {summary["name"]: summary["signal"] for summary in started.finish().summaries}

    assert signals["deleted"] == "SIGTERM"
    assert_endings(
        user.shell,
        {
            "drained": ("cancelled", 19, "the pod was evicted"),
            "deleted": ("cancelled", 143, ""),
            "greedy": ("out_of_memory", 40, "OOMKilled, with a memory limit of 64Mi"),
            "pressed": ("not_started", 19, "evicted: The node was low on disk"),
        },
    )


def test_a_large_folder_reaches_a_locked_down_pod(user):
    (user.shell.dir / "weights.bin").write_bytes(weights := os.urandom(2_500_000))
    locked = section(securityContext={"runAsUser": 1234})
    locked["pod_template"]["spec"]["volumes"].append({"name": "tmp", "emptyDir": {}})
    container = locked["pod_template"]["spec"]["containers"][0]
    container["volumeMounts"].append({"name": "tmp", "mountPath": "/tmp"})
    container |= {"name": "mine", "securityContext": {"readOnlyRootFilesystem": True}}
    check = f"echo '{hashlib.sha256(weights).hexdigest()}  weights.bin' | sha256sum -c"
    in_place = section(keys={"remote_dir": "/usr/share"})
    tests = {"sent": (f"{check} && test $UID = 1234", locked)}
    write_tests(user.shell, tests | {"in place": ("test $PWD = /usr/share", in_place)})

    ran = user("test", "--jobs", 2)

    assert ran.code == 0, output_of(ran)
    assert len(endings(user.shell)) == 2


def test_the_log_survives_an_outage_and_a_cancel_with_no_orchestrator(user, tmp_path):
    user.write_suite(TICK_ON)
    with _Gate(int(node.SERVER.rpartition(":")[2])) as gate:
        written = Path(user.target.env["KUBECONFIG"]).read_text()
        (tmp_path / "gated").write_text(written.replace(node.SERVER, gate.url))
        env = {"KUBECONFIG": tmp_path / "gated"}
        started = user.start_test(env=env)
        user.wait_for_output(started, "tick 3\n")
        gate.is_open = False
        user.wait_for_output(started, "Could not ask about the job")
        gate.is_open = True
        user.wait_for_output(started, f"tick {len(_ticks(started.so_far())) + 5}\n")
        started.kill()
        started.wait()

        elsewhere = user("cancel", "last")
        assert user("cancel", "last", env=env).code == 0
        attached = user("attach", "last", env=env)

    assert f"this ran on {gate.url}" in elsewhere.stderr
    assert (attached.code, attached.summary["signal"]) == (143, "SIGTERM"), output_of(attached)
    for ticks in map(_ticks, (started.so_far(), attached)):
        assert ticks == list(range(1, max(ticks) + 1))


def test_a_job_whose_log_cannot_be_read_is_kept_until_it_is_cancelled(user, api):
    namespace = in_new_namespace(user)
    role = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/roles/job-wrapper"
    rules = [rule for rule in api.get(role)["rules"] if rule["resources"] != ["pods/log"]]
    api.patch(role, {"rules": rules})
    write_tests(user.shell, {"unread": ("true", section() | {"namespace": namespace})})

    ran = user("test")

    assert (ran.code, ran.summary["outcome"]) == (19, "lost")
    [job] = api.find(f"/apis/batch/v1/namespaces/{namespace}/jobs")
    assert f"kubectl logs -n {namespace} job/{job['metadata']['name']}" in output_of(ran)
    assert user("cancel", "last").code == 0


def test_a_second_submit_makes_no_second_job_and_a_silent_node_ends_it(user, api, monkeypatch):
    job = make_job(
        user.shell.dir, "true", section(nodeName="silent"), {"API_TOKEN": "made-up-token"}
    )
    backend = KubernetesBackend(None)
    handle = backend.handle(job)
    backend.cancel(handle)  # there is nothing to cancel yet

    for _ in range(2):
        backend.submit(job, handle)

    pod = pod_named(api, "sample")
    [made] = api.find("/apis/batch/v1/namespaces/default/jobs")
    secrets = api.find("/api/v1/namespaces/default/secrets")
    owners = [secret["metadata"]["ownerReferences"][0]["uid"] for secret in secrets]
    assert owners == [made["metadata"]["uid"]] * 2
    assert "made-up-token" not in str([made, handle])

    running = {"name": "workload", "image": node.PYTHON_IMAGE, "state": {"running": {}}}
    api.patch(f"{pod}/status", {"status": {"phase": "Running", "containerStatuses": [running]}})
    assert backend.status(handle).state is JobState.RUNNING
    monkeypatch.setattr("job_wrapper.backends.kubernetes.backend._NODE_SECONDS", 0)
    backend.hurry(handle)
    fault = wait_for(lambda: backend.status(handle).fault)
    assert str(fault) == "the node silent does not answer"

    backend.cleanup(handle)
    api.delete(pod, gracePeriodSeconds=0)


def test_wrong_credentials_say_what_to_do(user, tmp_path, monkeypatch):
    authority = user.target.cluster.folder / "certs/apiserver.crt"
    (tmp_path / "stale").write_text(node.kubeconfig("made-up-stale", str(authority)))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "stale"))
    job, backend = make_job(user.shell.dir, "true", section()), KubernetesBackend("test")

    with pytest.raises(Refusal, match="Unauthorized; log in again"):
        backend.submit(job, backend.handle(job))


def _ticks(finished):
    return [int(number) for number in re.findall(r"(?m)^tick (\d+)$", output_of(finished))]


class _Gate(socketserver.ThreadingTCPServer):
    """In front of a port. While it is closed, it drops every connection."""

    daemon_threads = is_open = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self._port, self.url = port, f"https://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, near, _address):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self._port)) as far,
        ):
            while self.is_open:
                for source in select.select([near, far], [], [], 0.02)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    (far if source is near else near).sendall(data)
