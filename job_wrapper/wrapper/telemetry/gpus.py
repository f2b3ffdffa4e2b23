"""The machine's NVIDIA GPUs: which of them a run may use, and how busy they are."""

import contextlib
import ctypes
import re
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from job_wrapper.record.context import Gpu

_DRIVER_SECONDS = 5


class Device(NamedTuple):
    number: str
    uuid: str
    driver: str | None
    model: str

    def is_named_by(self, entry: str) -> bool:
        """`entry` is one of those in CUDA_VISIBLE_DEVICES."""
        return self.uuid.startswith(entry) if entry.startswith("GPU-") else self.number == entry


class Nvml:
    """Every GPU that the driver shows, whatever CUDA_VISIBLE_DEVICES says.

    It shows none when there is no driver, no nvidia-ml-py or no working NVML.
    """

    def __init__(self) -> None:
        self._count = 0
        try:
            # The library comes with the driver. Looking for it costs far less than the import.
            ctypes.CDLL("libnvidia-ml.so.1")
            import pynvml
        except (OSError, ImportError):
            return
        self._nvml = pynvml
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._count = pynvml.nvmlDeviceGetCount()

    def read(self) -> dict[str, float]:
        """Levels under the keys of Ray's metrics file, each followed by ":" and a GPU's index."""
        values: dict[str, float] = {}
        for index, handle in self._reachable():
            values[f"gpu_count:{index}"] = 1
            # A device under MIG reports no utilization.
            if rates := self._ask(self._nvml.nvmlDeviceGetUtilizationRates, handle):
                values[f"gpu_utilization:{index}"] = rates.gpu / 100
            if memory := self._ask(self._nvml.nvmlDeviceGetMemoryInfo, handle):
                values[f"gpu_memory_usage:{index}"] = memory.used
                values[f"gpu_total_memory:{index}"] = memory.total
        return values

    def devices(self) -> list[Device]:
        return [
            Device(
                number=str(index),
                uuid=self._ask(self._nvml.nvmlDeviceGetUUID, handle) or "",
                driver=self._ask(self._nvml.nvmlSystemGetDriverVersion),
                model=self._ask(self._nvml.nvmlDeviceGetName, handle) or "unknown",
            )
            for index, handle in self._reachable()
        ]

    def _reachable(self) -> Iterator[tuple[int, Any]]:
        for index in range(self._count):
            if (handle := self._ask(self._nvml.nvmlDeviceGetHandleByIndex, index)) is not None:
                yield index, handle

    def _ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        # Some drivers, under WSL for one, give a name that is not UTF-8.
        except (self._nvml.NVMLError, UnicodeDecodeError):
            return None


def find_gpu(env: Mapping[str, str]) -> Gpu | None:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves the run."""
    devices = _from_nvml() or _from_nvidia_smi()
    if (visible := env.get("CUDA_VISIBLE_DEVICES")) is not None and "MIG-" not in visible:
        devices = list(_visible(devices, visible))
    if not devices:
        return None
    models = " + ".join(sorted({each.model for each in devices}))
    return Gpu(models, len(devices), devices[0].driver)


def _visible(devices: list[Device], entries: str) -> Iterator[Device]:
    for entry in entries.split(","):
        if not (named := [each for each in devices if each.is_named_by(entry.strip())]):
            return  # CUDA stops at the first entry that names no device.
        yield named[0]


def _from_nvml() -> list[Device]:
    found: list[Device] = []
    # A GPU in trouble can hang any call to its driver.
    thread = threading.Thread(target=lambda: found.extend(Nvml().devices()), daemon=True)
    with contextlib.suppress(RuntimeError):  # There is a limit on processes.
        thread.start()
        thread.join(_DRIVER_SECONDS)
    return [*found]


def _from_nvidia_smi() -> list[Device]:
    """It comes with the driver, so it serves where the `gpu` extra is not installed."""
    try:
        listed = subprocess.run(
            ["nvidia-smi", "--query-gpu=index,uuid,driver_version,name", "--format=csv,noheader"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_DRIVER_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = re.findall(r"^(\d+), (.+?), (.+?), (.+?)\s*$", listed, re.MULTILINE)
    return [Device(*row) for row in rows]
