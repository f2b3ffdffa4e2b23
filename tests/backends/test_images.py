"""The image builder, with real engines and a real registry."""

import contextlib
import json
import os
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from job_wrapper.backends import Fault
from job_wrapper.backends.images import ENGINE_VARIABLE, ImageBuilder, image_name
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from job_wrapper.runner import placement
from job_wrapper.runner.request import RunRequest, Settings
from job_wrapper.runner.session import Reporter, Session
from job_wrapper.runner.stages.cache import Fingerprint
from job_wrapper.suite import load_suite
from job_wrapper.suite.schema.backends import ImageBuild
from support.kubernetes_jobs import make_job
from support.machine import free_port, require_program, wait_for
from support.sagemaker_registry import import_tiny_base, private_podman, running_registry

pytestmark = pytest.mark.xdist_group("images")


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with running_registry(tmp_path_factory.mktemp("registry")) as registry:
        yield registry


@pytest.fixture(scope="module")
def base():
    # pytest's folders are too long for podman's sockets.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name, value in private_podman(Path(folder)).items():
            patch.setenv(name, value)
        yield import_tiny_base(Path(folder), os.environ)


@pytest.fixture
def docker(base, registry, monkeypatch, tmp_path_factory):
    """docker's own client, with podman in the place of its daemon."""
    require_program("docker")
    monkeypatch.setenv(ENGINE_VARIABLE, "docker")
    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    socket = os.environ["DOCKER_HOST"]
    # docker's daemon speaks plain HTTP to loopback without being told.
    registries = tmp_path_factory.mktemp("daemon") / "registries.conf"
    registries.write_text(f'[[registry]]\nlocation = "{registry.host}"\ninsecure = true\n')
    env = {**os.environ, "CONTAINERS_REGISTRIES_CONF": str(registries)}
    command = ["podman", "system", "service", "--time=120", socket]
    with subprocess.Popen(command, env=env) as service:
        wait_for(Path(socket.removeprefix("unix://")).exists)
        yield
        service.terminate()


@pytest.fixture
def build(registry, base, tmp_path):
    (tmp_path / "Dockerfile").write_text("ARG WORD\nCOPY data /data\nRUN echo $WORD > /word\n")
    (tmp_path / "data").write_text(name := uuid.uuid4().hex)
    return ImageBuild(base=base, build_args={"WORD": "a b"}, repository=f"{registry.host}/{name}")


def provide(build, folder):
    notes = []
    return ImageBuilder().provide(build, make_job(folder, "true", {}), notes.append), notes


@pytest.mark.parametrize("engine", ["podman", "docker"])
def test_an_image_is_pushed_only_when_its_content_changes(
    engine, request, build, registry, tmp_path
):
    if engine == "docker":
        request.getfixturevalue("docker")
    reference, notes = provide(build, tmp_path)

    digest, manifest = registry.manifest(image_name(build, tmp_path))
    assert reference == f"{build.repository}@{digest}"
    assert "Image step 3/4: COPY data /data" in notes
    if engine == "podman":  # as a daemon, it does not report layers in docker's words
        assert sum(note.startswith("Layer ") for note in notes) == len(manifest["layers"]) == 3

    unchanged = f"The image {image_name(build, tmp_path)} is unchanged."
    assert provide(build, tmp_path) == (reference, [unchanged])
    assert registry.pushes(build.repository.partition("/")[2]) == 1

    (tmp_path / "data").write_text("changed")
    assert provide(build, tmp_path)[0] != reference


def test_byod_is_built_on_what_the_tag_stands_for_today(registry, base, tmp_path):
    nightly = f"{registry.host}/{uuid.uuid4().hex}:nightly-gpu"
    (tmp_path / "ray_release/byod").mkdir(parents=True)
    (tmp_path / "ray_release/byod/more.sh").write_text(
        '#!/bin/bash\r\nread -r day < /day\r\n[[ $day ]] && echo "$day $WORDS" > /made\r\n'
    )
    variables = ['WORDS=it\'s "é" \\', "LIBRARIES=$LIBRARIES:/more", "API_TOKEN=hunter2hunter2"]
    byod = {"type": "gpu", "post_build_script": "more.sh", "runtime_env": variables}
    entry = {"name": "a", "run": {"script": "true"}, "cluster": {"byod": byod}}
    (tmp_path / "suite.yaml").write_text(json.dumps([entry]))
    settings = Settings(backend="anyscale", image=nightly.replace("gpu", "{{ type }}"))
    request = RunRequest(load_suite([tmp_path / "suite.yaml"]).tests[0], settings)
    image = placement.ready(request).test.anyscale.image

    def podman(*arguments):
        return subprocess.run(["podman", *arguments], check=True, stdout=subprocess.PIPE).stdout

    def publish(day):
        """This machine's own copy of the tag stays as it was, as when another machine pushes."""
        (tmp_path / "Dockerfile").write_text(
            f"FROM {base}\nENV LIBRARIES=/lib\nRUN echo {day} >/day"
        )
        podman("build", "--quiet", "--format=docker", "--tag=localhost/base", tmp_path)
        podman("push", "--quiet", "--tls-verify=false", "localhost/base", nightly)

    def check(reference, day):
        proof = f'read -r made < /made; case $made in "{day} it"*) ;; *) exit 1; esac'
        (tmp_path / "Dockerfile").write_text(f"FROM {reference}\nRUN {proof}")
        podman("build", "--quiet", "--tls-verify=false", tmp_path)

    with pytest.raises(Fault, match="nightly-gpu was not found"):
        provide(image, tmp_path)

    publish("monday")
    first, _ = provide(image, tmp_path)
    check(first, "monday")
    [built] = json.loads(podman("image", "inspect", first))
    assert {'WORDS=it\'s "é" \\', "LIBRARIES=/lib:/more"} <= set(built["Config"]["Env"])
    assert "hunter2" not in json.dumps(built)
    again, [note] = provide(image, tmp_path)
    assert again == first
    assert image_name(image, tmp_path) in note

    publish("tuesday")
    check(provide(image, tmp_path)[0], "tuesday")


def test_a_stage_is_not_reused_once_its_tag_has_moved(build, base, tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_WRAPPER_HOME", str(tmp_path / "home"))
    tag = f"{build.repository}:nightly"
    section = {"pod_template": {"spec": {"containers": [{"image": tag}]}}}
    test = make_job(tmp_path, "true", section).test

    def push(*options):
        subprocess.run(["podman", "push", "--tls-verify=false", *options, base, tag], check=True)

    def fingerprint():
        return Fingerprint(test, "kubernetes", None, Session(Reporter()))

    push("--format=v2s2")
    (first := fingerprint()).remember("earlier", 1)
    assert [*fingerprint().known_runs()] == ["earlier"]
    push("--format=oci")
    assert not [*fingerprint().known_runs()]
    assert first.change() == "its image changed while it ran"


def test_tests_that_share_an_image_build_it_once(build, registry, tmp_path):
    with ThreadPoolExecutor() as pool:
        references = {found for found, _ in pool.map(provide, [build] * 3, [tmp_path] * 3)}

    assert len(references) == registry.pushes(build.repository.partition("/")[2]) == 1


def test_podman_is_used_when_docker_has_no_daemon(build, tmp_path, monkeypatch):
    monkeypatch.delenv(ENGINE_VARIABLE)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")

    assert provide(build, tmp_path)[1][0].endswith("with podman.")


def test_without_an_engine_it_says_what_to_install(build, tmp_path, monkeypatch):
    monkeypatch.delenv(ENGINE_VARIABLE)
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(Refusal, match="needs docker or podman: neither is on PATH"):
        provide(build, tmp_path)


def test_a_failed_build_shows_the_end_of_its_output(build, tmp_path):
    (tmp_path / "Dockerfile").write_text("RUN echo no such $((6 * 7)); exit 3\n")

    with pytest.raises(Refusal, match="no such 42") as refusal:
        provide(build, tmp_path)
    assert refusal.value.exit_code == Code.IMAGE_BUILD


def test_a_registry_that_is_down_is_a_fault(build, tmp_path):
    nowhere = build.model_copy(update={"repository": f"127.0.0.1:{free_port()}/app"})

    with pytest.raises(Fault, match="connection refused"):
        provide(nowhere, tmp_path)


def test_cancel_stops_a_build(build, tmp_path):
    (tmp_path / "Dockerfile").write_text("RUN sleep 47\n")
    builder = ImageBuilder()

    def sleepers():
        with contextlib.suppress(psutil.Error):
            children = psutil.Process().children(recursive=True)
            return [child for child in children if child.cmdline() == ["sleep", "47"]]

    with ThreadPoolExecutor() as pool:
        building = pool.submit(builder.provide, build, make_job(tmp_path, "true", {}), print)
        running = wait_for(sleepers)
        builder.cancel()
        with pytest.raises(Refusal, match="cancelled"):
            building.result(30)
    assert not psutil.wait_procs(running, timeout=20)[1]


@pytest.mark.parametrize(
    ("changed", "matters"),
    [
        ("src/a.py", True),
        ("a.log", False),
        ("src/a.log", True),
        ("src/deep/a.pyc", False),
        ("out/a", False),
        ("out/kept", True),
    ],
)
def test_the_tag_follows_what_the_build_can_read(tmp_path, changed, matters):
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")
    (tmp_path / ".dockerignore").write_text("# notes\n*.log\n**/*.py[cod]\n/out/\n!out/kept\n")
    (tmp_path / changed).parent.mkdir(parents=True, exist_ok=True)
    before = image_name(ImageBuild(repository="app"), tmp_path)

    (tmp_path / changed).write_text("new")

    assert (image_name(ImageBuild(repository="app"), tmp_path) != before) == matters


def test_the_tag_of_a_dockerfile_that_copies_nothing_follows_only_the_settings(tmp_path):
    (tmp_path / "Dockerfile").write_text("ARG BASE_IMAGE\nFROM $BASE_IMAGE\nRUN true\n")
    variants = [{}, {"base": "b"}, {"build_args": ["N=1"]}, {"platform": "linux/arm64"}]
    builds = [ImageBuild(**{"repository": "app", "base": "a", **keys}) for keys in variants]
    names = {image_name(build, tmp_path) for build in builds}

    (tmp_path / "train.py").write_text("new")

    assert len(names) == len(variants)
    assert {image_name(build, tmp_path) for build in builds} == names


@pytest.mark.parametrize(
    ("dockerfile", "keys", "message"),
    [
        (b"RUN true", {}, "has no FROM line"),
        (b"FROM a", {"base": "b"}, "would not use `image.base`"),
        (b"FROM a", {"repository": None}, "`image.repository` is missing"),
        (b"FROM a", {"dockerfile": "other"}, "other for the image: No such file"),
        (b"FROM a", {"context": "other"}, "is not a folder"),
        (b"FROM a", {"build_args": {"HF_TOKEN": "made-up-token"}}, "HF_TOKEN is a secret"),
        ("FROM a".encode("utf-16"), {}, "save it as UTF-8"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, dockerfile, keys, message):
    (tmp_path / "Dockerfile").write_bytes(dockerfile)

    with pytest.raises(Refusal, match=message):
        image_name(ImageBuild(**{"repository": "app", **keys}), tmp_path)


def test_a_known_secret_is_not_built_into_the_image(build, tmp_path, monkeypatch):
    monkeypatch.setenv("A_TOKEN", token := "made-up-Zx81QmPl0a")
    (tmp_path / "data").write_text(f"token={token}\n")
    (tmp_path / "blob").write_text(f"\0{token}")
    check = 'read -r line </in/data; test "$line" = "token=***" && test ! -e /in/blob'
    (tmp_path / "Dockerfile").write_text(f"COPY . /in\nRUN {check}\n")

    _, notes = provide(build, tmp_path)

    assert len([note for note in notes if "holds a secret" in note]) == 2
    assert token in (tmp_path / "data").read_text()
    (tmp_path / "Dockerfile").write_text(f"ENV A={token}\n")
    with pytest.raises(Refusal, match="has a secret"):
        provide(build, tmp_path)
