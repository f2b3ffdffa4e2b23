import sys

import pytest

from job_wrapper.suite import ClusterSize, ComputeError, cluster_size, render_compute


@pytest.fixture
def render(write, load):
    def render(template):
        write(template, "compute.yaml")
        cluster = "{cluster_compute: compute.yaml, cloud_id: cld_1}"
        (test,) = load(f"- {{name: a, run: {{script: x}}, cluster: {cluster}}}")
        return render_compute(test, {"NODES": "2"})

    return render


def test_a_template_sees_the_environment_and_the_tests_cloud(render):
    assert render("""
        cloud_id: {{env["ANYSCALE_CLOUD_ID"]}}
        max_workers: {{env.NODES}}
        region: {{env["REGION"] | default("us-west-2")}}
        unset: {{env["UNSET"]}}
    """) == {"cloud_id": "cld_1", "max_workers": 2, "region": "us-west-2", "unset": None}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(render, encoding):
    assert render("a: café\r\nb: {{env.NODES}}\r\n".encode(encoding)) == {"a": "café", "b": 2}


def test_a_template_may_loop(render):
    template = "zones: [{% for n in range(env.NODES | int) %}z{{n}},{% endfor %}]"
    assert render(template) == {"zones": ["z0", "z1"]}


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("a: 1\nb: {{ env[ }}", "line 2"),
        ("a: {{ env.__class__.__mro__ }}", "unsafe"),
        ("a: {{ 'x' * 2000000 }}", "more than 1 MiB"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "long"),
        pytest.param("#" * (1 << 20) + "\n", "larger than 1 MiB", id="large"),
        pytest.param(
            "a: {{ 'x' * 2 ** 30 }}",
            "too much memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps it"),
        ),
        ("a: 1\nb: café".encode("cp1252"), r"save it as UTF-8 \(line 2\)"),
        pytest.param("a: {{ " + "(" * 9999 + " }}", "nested too deeply", id="deep"),
        ("a: [", "not valid YAML"),
        ("a: " + "[" * 100, "levels deep"),
        ("- a", "must be a mapping"),
        ("aws: {BlockDeviceMappings: [{Ebs: {VolumeSize: 1}}]}", "DeleteOnTermination"),
    ],
)
def test_a_bad_template_is_refused_with_its_file_and_cause(render, template, cause):
    with pytest.raises(ComputeError, match=f"compute.yaml: .*{cause}"):
        render(template)


@pytest.mark.parametrize(
    ("instance", "cpus", "gpus"),
    [
        ("m5.large", 2, 0),
        ("m6i.16xlarge", 64, 0),
        ("g4dn.xlarge", 4, 1),
        ("g5.12xlarge", 48, 4),
        ("g5.16xlarge", 64, 1),
        ("p4d.24xlarge", 96, 8),
        ("g99.2xlarge", 8, None),
        ("n2d-standard-96", 96, 0),
        ("n1-standard-64-nvidia-v100-16gb-4", 64, 4),
        ("g2-standard-24", 24, 2),
        ("a2-highgpu-2g", 24, 2),
        ("mystery", None, None),
    ],
)
def test_an_instances_size_follows_from_its_name(instance, cpus, gpus):
    assert cluster_size({"head_node": {"instance_type": instance}}) == ClusterSize(cpus, gpus)


def test_workers_count_by_their_maximum_else_their_minimum_else_once():
    node = {"instance_type": "g4dn.xlarge"}
    counts = [{"min_workers": 1, "max_workers": 10}, {"min_nodes": "3"}, {}, {"max_workers": 0}]
    compute = {"head_node_type": node, "worker_node_types": [node | count for count in counts]}
    assert cluster_size(compute) == ClusterSize(60, 15)
    assert cluster_size({}) == ClusterSize(None, None)
