"""fio's `--output-format=json`.

For each kind of I/O that a job did: JOB.read.iops, JOB.read.bandwidth, the mean of each latency as
in JOB.read.clat.mean, and its percentiles from the median up, as in JOB.read.clat.p99.9.
"""

from collections.abc import Iterator
from typing import Any

from job_wrapper.formats.reader import Document, Reading, Report, has_keys


def recognises(document: Document) -> bool:
    return has_keys(document, "fio version")


def read(document: Document) -> Report:
    # With `numjobs` and no `group_reporting`, each copy of a job has an entry of its own.
    copies: dict[tuple[str, Any], list[dict[str, Any]]] = {}

    def sort(job: dict[str, Any]) -> None:
        copies.setdefault((str(job["jobname"]), job.get("groupid")), []).append(job)

    report = Report("fio", {"version": document.json["fio version"]})
    report.add(document.json.get("jobs") or document.json.get("client_stats", ()), sort)
    return report.add(copies.values(), _readings)


def _readings(jobs: list[dict[str, Any]]) -> Iterator[Reading]:
    name = str(jobs[0]["jobname"])
    error = next((f"fio's error {job['error']}" for job in jobs if job.get("error")), None)
    figures = [
        reading
        for kind in ("read", "write", "trim", "mixed", "sync")
        if (parts := [job[kind] for job in jobs if _did_io(job.get(kind) or {})])
        for reading in _of_kind(f"{name}.{kind}", parts)
    ]
    if not figures:
        yield Reading(name, None, error=error or "it did no I/O")
    yield from (reading._replace(error=error) for reading in figures)


def _did_io(part: dict[str, Any]) -> bool:
    return bool(part.get("total_ios") or part.get("iops"))


def _of_kind(name: str, parts: list[dict[str, Any]]) -> Iterator[Reading]:
    """The copies' rates add up, and their latencies are samples."""
    if "iops" in parts[0]:
        yield Reading(f"{name}.iops", sum(part["iops"] for part in parts), "1/s")
    if "bw" in parts[0] or "bw_bytes" in parts[0]:
        rates = (part["bw_bytes"] if "bw_bytes" in part else part["bw"] * 1024 for part in parts)
        yield Reading(f"{name}.bandwidth", sum(rates), "B/s")
    for kind in ("lat", "clat", "slat"):
        latencies = [part[f"{kind}_ns"] for part in parts if part.get(f"{kind}_ns", {}).get("mean")]
        if not latencies:
            continue
        yield Reading(f"{name}.{kind}.mean", [each["mean"] for each in latencies], "ns")
        for level in latencies[0].get("percentile", ()):
            if float(level) >= 50:
                samples = [each["percentile"][level] for each in latencies]
                yield Reading(f"{name}.{kind}.p{float(level):g}", samples, "ns")
