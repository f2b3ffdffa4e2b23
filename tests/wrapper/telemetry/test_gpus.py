"""The real nvidia-ml-py against a stand-in for the driver's library, compiled here.

Each case runs in a child, because the loader reads LD_LIBRARY_PATH only at start-up.
"""

import json
import os
import subprocess
import sys

import pytest

from job_wrapper.wrapper.telemetry import gpus
from support.machine import require_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVML's library is for Linux")

# Device 0 is ordinary, 1 is under MIG, 2 has fallen off the bus, 3 answers nothing usefully.
DRIVER = r"""
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_LOADED = 9, GPU_IS_LOST = 15 };
static int devices[] = {0, 1, 2, 3};

int nvmlInitWithFlags(unsigned flags) { return getenv("NOT_LOADED") ? NOT_LOADED : OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = getenv("NO_DEVICES") ? 0 : 4;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **device) {
    *device = &devices[index];
    return index == 2 ? GPU_IS_LOST : OK;
}

int nvmlDeviceGetName(int *device, char *name, unsigned size) {
    strncpy(name, *device == 3 ? "\xf8\x95" : "Stand-in GPU", size);
    return OK;
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    strncpy(version, "550.54", size);
    return OK;
}

int nvmlDeviceGetUtilizationRates(int *device, unsigned gpu_and_memory[2]) {
    static unsigned percent = 0;
    if (*device != 0) return NOT_SUPPORTED;
    gpu_and_memory[0] = percent;
    gpu_and_memory[1] = 99;
    percent += 75;
    return OK;
}

int nvmlDeviceGetMemoryInfo(int *device, unsigned long long total_free_used[3]) {
    if (*device == 3) return NO_PERMISSION;
    total_free_used[0] = 80ULL << 30;
    total_free_used[1] = 70ULL << 30;
    total_free_used[2] = 10ULL << 30;
    return OK;
}
"""
READ_TWICE = """
import json, sys
from job_wrapper.wrapper.telemetry.gpus import Nvml
nvml = Nvml()
seen = {"readings": [nvml.read(), nvml.read()], "models": [d.model for d in nvml.devices()]}
print(json.dumps(seen | {"imported": bool(sys.modules.get("pynvml"))}))
"""
NOTHING = {"readings": [{}, {}], "models": []}
GIB = 2**30
NVIDIA_SMI = """#!/bin/sh
echo '0, GPU-aaaa, 550.54, NVIDIA L4'
echo '1, GPU-bbbb, 550.54, NVIDIA H100 80GB HBM3'
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (folder / "nvml.c").write_text(DRIVER)
    build = [require_program("cc"), "-shared", "-fPIC", "-o", "libnvidia-ml.so.1", "nvml.c"]
    subprocess.run(build, cwd=folder, check=True)
    return folder


def observe(library_folder, prelude="", **variables):
    # Some builds of Python need the inherited path to find their own library.
    path = filter(None, [str(library_folder), os.environ.get("LD_LIBRARY_PATH")])
    env = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(path), **variables}
    command = [sys.executable, "-c", prelude + READ_TWICE]
    return json.loads(subprocess.check_output(command, env=env))


def test_each_reachable_device_reports_what_it_supports(driver):
    seen = observe(driver)
    first, second = seen["readings"]

    assert seen["models"] == ["Stand-in GPU", "Stand-in GPU", "unknown"]
    assert first == {
        "gpu_count:0": 1,
        "gpu_utilization:0": 0,
        "gpu_memory_usage:0": 10 * GIB,
        "gpu_total_memory:0": 80 * GIB,
        "gpu_count:1": 1,
        "gpu_memory_usage:1": 10 * GIB,
        "gpu_total_memory:1": 80 * GIB,
        "gpu_count:3": 1,
    }
    assert second == first | {"gpu_utilization:0": 0.75}


def test_without_a_driver_the_binding_is_not_imported(tmp_path):
    # The loader gives up at a file that is no library, so this also hides a real driver.
    (tmp_path / "libnvidia-ml.so.1").touch()

    assert observe(tmp_path) == NOTHING | {"imported": False}


@pytest.mark.parametrize("fault", ["NOT_LOADED", "NO_DEVICES"])
def test_a_driver_with_nothing_to_offer_gives_none(driver, fault):
    assert observe(driver, **{fault: "1"}) == NOTHING | {"imported": True}


def test_a_missing_binding_gives_none(driver):
    hide_binding = "import sys; sys.modules['pynvml'] = None"

    assert observe(driver, hide_binding) == NOTHING | {"imported": False}


def test_the_context_names_the_gpus_that_the_run_may_use(shell, driver):
    path = os.pathsep.join(filter(None, [str(driver), os.environ.get("LD_LIBRARY_PATH")]))
    shell.run("true", env={"LD_LIBRARY_PATH": path, "CUDA_VISIBLE_DEVICES": "1,0"})
    wanted = {"model": "Stand-in GPU", "count": 2, "driver": "550.54"}
    assert shell.record()["context"]["gpu"] == wanted


@pytest.mark.parametrize(
    ("visible", "wanted"),
    [
        (None, ("NVIDIA H100 80GB HBM3 + NVIDIA L4", 2, "550.54")),
        ("GPU-bb", ("NVIDIA H100 80GB HBM3", 1, "550.54")),
        ("0,-1,1", ("NVIDIA L4", 1, "550.54")),
        ("", None),
    ],
)
def test_without_nvml_a_stand_in_for_nvidia_smi_is_asked(tmp_path, monkeypatch, visible, wanted):
    (tmp_path / "nvidia-smi").write_text(NVIDIA_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_from_nvml", list)
    gpu = gpus.find_gpu({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert (gpu and (gpu.model, gpu.count, gpu.driver)) == wanted
