"""A test runs on what it asks for, or not at all. test_images.py has the real builds."""

import json
import re

import pytest

from job_wrapper.backends.image_recipe import read_recipe
from job_wrapper.backends.images import image_name
from job_wrapper.backends.local import LocalBackend
from job_wrapper.errors import Refusal
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.run import RunRecord
from job_wrapper.reporting.bisect_command import flags_to_run_like
from job_wrapper.runner import placement
from job_wrapper.runner.request import RunRequest, Settings
from job_wrapper.runner.rerun import RerunPlanner
from job_wrapper.suite import Test, load_suite
from job_wrapper.suite.stage_tests import triggered_test
from support.git import commit

RUN = {"run": {"script": "touch started"}}
GPU = {"cluster": {"byod": {"type": "gpu"}}}
COMPUTE = {"cluster": {"cluster_compute": "nodes.yaml"}}
SCRIPT = {"cluster": {"byod": {"post_build_script": "more.sh"}}}
BY_TYPE = "example.com/ray:{{ type }}"


@pytest.fixture
def ready(tmp_path):
    def ready(keys, *others, smoke=False, **settings):
        own = {"name": "a", **({} if "stages" in keys else RUN), **keys}
        (tmp_path / "suite.yaml").write_text(json.dumps([own, *others]))
        test = load_suite([tmp_path / "suite.yaml"]).tests[0]
        return placement.ready(RunRequest(test.smoke() if smoke else test, Settings(**settings)))

    return ready


def byod(**keys):
    return {"cluster": {"byod": keys}}


def test_the_manuals_template_gives_rays_names(ready, tmp_path, monkeypatch, request):
    page = (request.config.rootpath / "docs/from-ray.md").read_text()
    template = re.search(r'IMAGE="(.*?)"', page, re.DOTALL)[1].replace("\\\n", "")
    (tmp_path / "aws.env").write_text("REGISTRY=ecr.example.com")
    (tmp_path / "gce.env").write_text("REGISTRY=gcr.example.com/ci")
    sha = commit(tmp_path, "aws.env")[:6]
    monkeypatch.delenv("RELEASE_PY", raising=False)

    def image(keys):
        return ready(keys, backend="anyscale", image=template).test.anyscale.image

    assert image(byod()) == f"ecr.example.com/anyscale/ray:{sha}-py39-cpu"
    assert image(GPU | {"env": "gce"}) == f"gcr.example.com/ci/anyscale/ray-ml:{sha}-py39-gpu"
    llm = byod(type="llm-cu124") | {"python": "3.11"}
    assert image(llm) == f"ecr.example.com/anyscale/ray-llm:{sha}-py311-cu124"
    monkeypatch.setenv("RELEASE_PY", "3.10")
    assert image(byod(type="cu123")) == f"ecr.example.com/anyscale/ray:{sha}-py310-cu123"


@pytest.mark.parametrize(
    ("keys", "settings", "cause"),
    [
        (byod(), {"backend": "anyscale"}, "no image"),
        ({"cluster": {"cluster_env": "app.yaml"}}, {"backend": "anyscale"}, "cluster_env"),
        (GPU, {"backend": "kubernetes"}, "kubernetes.image"),
        (GPU | {"backend": "sagemaker"}, {}, "sagemaker.image"),
        (GPU, {"backend": "ray"}, "byod.type"),
        (byod(runtime_env=["RAY_memory_usage_threshold=0.5"]), {"backend": "ray"}, "RAY_memory"),
        (GPU, {}, "--backend local"),
        (COMPUTE, {}, "cluster_compute"),
        (COMPUTE | {"stages": [{"name": "s", "script": "x"}]}, {}, "cluster_compute"),
        ({}, {"image": "ray:1"}, "local back end"),
        ({}, {"image": "ray:1", "backend": "ray"}, "ray back end"),
        (SCRIPT, {"image": "ray:1", "backend": "anyscale"}, "more.sh"),
        (byod(python_depset="a.lock"), {"image": "ray:1", "backend": "anyscale"}, "python_depset"),
        (GPU, {"image": "ray:{{ typo }}", "backend": "anyscale"}, "typo"),
        (GPU, {"image": "ray:{type}", "backend": "anyscale"}, "double braces"),
        (GPU, {"image": "{{ '' }}", "backend": "anyscale"}, "empty"),
    ],
)
def test_a_test_that_would_run_on_something_else_is_refused(ready, keys, settings, cause):
    with pytest.raises(Refusal, match=cause):
        ready(keys, **settings)


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        (COMPUTE, {"backend": "local"}),
        (GPU | {"backend": "local"}, {"image": "ray:1"}),
        (COMPUTE | {"stages": [{"name": "s", "script": "x", "backend": "local"}]}, {}),
        (byod(runtime_env=["A=1"], pip=["rich"]), {"backend": "ray"}),
        (SCRIPT, {"backend": "ray", "image": "none"}),
        (SCRIPT, {"backend": "anyscale", "image": "none"}),
    ],
)
def test_what_was_asked_for_needs_no_image(ready, keys, settings):
    assert ready(keys, **settings).test.anyscale is None


def test_the_flag_replaces_a_tests_own_image_or_the_base_of_its_dockerfile(ready, tmp_path):
    own = GPU | {"backend": "kubernetes", "kubernetes": {"image": "own:1"}}
    assert ready(own).test.kubernetes.image == "own:1"
    assert ready(own, image=BY_TYPE).test.kubernetes.image == "example.com/ray:gpu"

    (tmp_path / "Dockerfile").write_text("RUN own")
    built = own | byod(runtime_env=["A=1"]) | {"kubernetes": {"image": {"repository": "ours"}}}
    recipe = read_recipe(ready(built, image=BY_TYPE).test.kubernetes.image, tmp_path)
    assert recipe.dockerfile.split("\n")[:3] == ["FROM example.com/ray:cpu", "RUN own", 'ENV A="1"']
    assert recipe.repository == "ours"


def test_a_layer_goes_beside_its_base_unless_told_otherwise(ready, tmp_path):
    def name(value, **more):
        keys = byod(runtime_env=[f"A={value}"])
        request = ready(keys, backend="anyscale", image="localhost:5000/ray:1", **more)
        return image_name(request.test.anyscale.image, tmp_path)

    assert re.fullmatch(r"localhost:5000/ray:1-\w{12}", name(1))
    assert name(1) == name(1) != name(2)
    assert name(1, image_repository="ours/{{ type }}").startswith("ours/cpu:1-")


def test_the_job_sets_what_the_image_must_not_hold_and_not_what_it_expanded(ready, monkeypatch):
    monkeypatch.setenv("COPIED", "outer")
    keys = byod(runtime_env=["A=1", "PATH=$PATH:/more", "COPIED", "API_TOKEN=hunter2hunter2"])
    request = ready(keys, backend="kubernetes", image=BY_TYPE)
    assert request.test.kubernetes.image.layer == 'ENV A="1"\nENV PATH="$PATH:/more"'
    job = request.job(LocalBackend(None), "id", request.origin())
    assert job.variables == {"A": "1", "COPIED": "outer", "API_TOKEN": "hunter2hunter2"}


@pytest.mark.parametrize(("smoke", "tag"), [(False, "gpu"), (True, "cpu")])
def test_a_triggered_test_has_its_own_image_in_the_record(ready, tmp_path, smoke, tag):
    def triggering(name):
        return {"stages": [{"name": "next", "trigger": name}], "smoke_test": {"team": "a"}}

    last = {"name": "c", "backend": "anyscale", **RUN, **GPU, "smoke_test": byod(type="cpu")}
    suite = triggering("b"), {"name": "b", **triggering("c")}, last
    with pytest.raises(Refusal, match=r"it triggers b: it triggers c: .* no image"):
        ready(*suite, smoke=smoke)

    definition = ready(*suite, smoke=smoke, image=BY_TYPE).test.definition()
    again = Test.from_definition(definition, tmp_path / "suite.yaml", smoke)
    assert triggered_test(triggered_test(again, "b"), "c").anyscale.image.endswith(f":{tag}")


def test_a_compute_file_keeps_every_test_from_starting_unless_local_is_asked_for(shell, suite):
    suite(first=RUN, second=RUN | COMPUTE)
    assert shell("test").code == 11
    assert not (shell.dir / "started").exists()
    assert shell("test", "second", "--backend", "local").code == 0
    assert shell("rerun", "last").code == 0


def test_a_dry_run_shows_the_image_of_a_test_that_it_would_refuse(shell, suite):
    suite(fine=RUN | GPU, lacking=RUN | SCRIPT)
    ran = shell("test", "--backend", "kubernetes", "--image", BY_TYPE, "--dry-run", "--json")
    assert ran.code == 11
    assert [each["image"] for each in ran.objects] == ["example.com/ray:gpu", "example.com/ray:cpu"]
    [container] = ran.objects[0]["request"]["job"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "example.com/ray:gpu"
    assert "lacking: the post_build_script" in ran.stderr


def test_a_rerun_has_the_same_image_though_the_commit_and_the_script_changed(
    shell, suite, monkeypatch
):
    suite(a=RUN | SCRIPT)
    (shell.dir / "more.sh").write_text("echo old")
    old = commit(shell.dir, "more.sh")
    # It gets a record and goes no further, since there is no kubeconfig.
    shell("test", "--backend", "kubernetes", "--image", "ray:{{ commit }}", "--retries", "0")
    (shell.dir / "more.sh").write_text("echo new")
    new = commit(shell.dir, "more.sh")
    monkeypatch.setenv("JOB_WRAPPER_HOME", str(shell.home))

    def image(**settings):
        [request] = RerunPlanner(Settings(**settings), None, False, print).one("last", None)
        return placement.ready(request).test.kubernetes.image

    assert image().base == f"ray:{old}"
    assert "echo old" in image().layer
    assert image(image="ray:{{ commit }}").base == f"ray:{new}"
    assert "echo new" in image(image="ray:{{ commit }}").layer


def test_a_bisect_gives_each_commit_its_own_image(shell, suite):
    suite(a=RUN | GPU)
    commits = [commit(shell.dir, "release_tests.yaml"), commit(shell.dir)]
    flags = ["--backend=kubernetes", "--image=ray:{{commit[:7]}}-gpu"]
    assert shell("bisect", "a", *commits, flags[0]).code == 11
    # Each try gets a record and goes no further, since there is no kubeconfig.
    tried = shell("bisect", "a", *commits, *flags, "--json").objects[0]
    record = RunRecord(RunFolder(shell.home / "runs" / tried["run_ids"][0]))
    assert record.context.test.definition["image"] == f"ray:{tried['commit'][:7]}-gpu"
    assert list(flags_to_run_like(record)) == flags
