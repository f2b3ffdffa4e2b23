"""BenchmarkDotNet's JSON exporters.

The time of an operation is the benchmark's full name, which has its parameters. Its memory is
NAME.allocated, and another diagnoser's figure NAME.ID.
"""

import collections
import re
from collections.abc import Iterator
from typing import Any

from job_wrapper.formats.reader import Document, Reading, Report, has_keys


def recognises(document: Document) -> bool:
    return has_keys(document, "HostEnvironmentInfo")


def read(document: Document) -> Report:
    entries = document.json.get("Benchmarks", ())
    jobs = collections.Counter(_name(entry) for entry in entries if isinstance(entry, dict))

    def readings(entry: dict[str, Any]) -> Iterator[Reading]:
        name = _name(entry)
        return _readings(f"{name}.{_job(entry)}" if jobs[name] > 1 else name, entry)

    return Report("BenchmarkDotNet", document.json["HostEnvironmentInfo"]).add(entries, readings)


def _name(entry: dict[str, Any]) -> str:
    parts = (entry.get(key) for key in ("Namespace", "Type", "Method"))
    name = str(entry.get("FullName") or ".".join(str(part) for part in parts if part))
    parameters = entry.get("Parameters")
    return f"{name}({parameters})" if parameters and "(" not in name else name


def _job(entry: dict[str, Any]) -> str:
    """The job in `Type.Method: Job-QWERTY(Runtime=.NET 8.0) [N=1]`, less its made-up letters."""
    job = entry["DisplayInfo"].partition(": ")[2].partition(" [")[0]
    return re.sub(r"^Job-[A-Z]+", "Job", job)


def _readings(name: str, entry: dict[str, Any]) -> Iterator[Reading]:
    if not (statistics := entry["Statistics"]):
        yield Reading(name, None, error="it failed")
        return
    yield Reading(name, statistics.get("OriginalValues") or statistics["Median"], "ns")
    allocated = (entry.get("Memory") or {}).get("BytesAllocatedPerOperation")
    if allocated is not None:
        yield Reading(f"{name}.allocated", allocated, "B", "lower")
    for figure in entry.get("Metrics") or ():
        about = figure["Descriptor"]
        if about["Id"] != "Allocated Memory":
            is_higher, unit = about.get("TheGreaterTheBetter"), about.get("Unit")
            yield Reading(
                f"{name}.{about['Id']}",
                figure["Value"],
                None if unit == "Count" else unit,
                "higher" if is_higher else "lower",
            )
