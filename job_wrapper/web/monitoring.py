"""What a monitoring system asks for: /healthz and /metrics."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from job_wrapper.analysis.release import EXIT_CODES
from job_wrapper.analysis.runs import STATUSES
from job_wrapper.web.api import as_json
from job_wrapper.web.per_test import FOR_A_PAGE
from job_wrapper.web.releases import Releases
from job_wrapper.web.sign_in import is_stranger
from job_wrapper.web.source import DataSource

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"

Status = Literal["ok", "degraded", "failing"]


@dataclass(frozen=True)
class Health:
    status: Status
    faults: list[str]


def monitoring_routes(source: DataSource, releases: Releases) -> APIRouter:
    routes, gauges = APIRouter(), _Gauges(source, releases)

    @routes.get("/healthz", response_model=Health, responses={503: {"model": Health}})
    def health(request: Request) -> Response:
        """503 if the state folder cannot be read. A bucket that fails, or that has not been read
        for two intervals, only makes it `degraded`, because a restart would not mend that.
        The status needs no token, but the faults do."""
        failing, degraded = source.of_folder.troubles, source.of_bucket.troubles
        status: Status = "failing" if failing else "degraded" if degraded else "ok"
        faults = [] if is_stranger(request) else (failing or degraded)[:10]
        return as_json(Health(status, faults), 503 if failing else 200)

    @routes.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """Gauges in Prometheus's text format."""
        return Response(generate_latest(gauges), media_type=_TEXT_FORMAT)

    return routes


class _Gauges(Collector):
    def __init__(self, source: DataSource, releases: Releases) -> None:
        self._source, self._releases = source, releases

    def collect(self) -> Iterator[GaugeMetricFamily]:
        source, release = self._source, self._releases.release("", "", FOR_A_PAGE)
        readiness = release.answer and release.answer.readiness
        answers = {(each,): each == readiness for each in EXIT_CODES}
        yield _gauge("release", "1 for the overview's answer, once it is known", "answer", answers)

        tests = release.regroup(source.tests)
        runs = {(status,): source.run_counts.get(status, 0) for status in STATUSES}
        yield _gauge("recorded_runs", "Runs on record", "status", runs)
        states = collections.Counter((test.team or "", test.state) for test in tests)
        yield _gauge("tests", "Tests in each state", "team state", states)

        named = {(test.name, test.team or ""): test for test in tests}
        for name, meaning, value_of in (
            ("test_blocking", "1 if its group is blocking", lambda t: t.group == "blocking"),
            ("test_regressions", "Its metrics that are flagged", lambda t: len(t.regressions)),
            ("test_duration_seconds", "Of its newest run's workload", lambda t: t.latest.seconds),
        ):
            yield _gauge(name, meaning, "test team", {k: value_of(t) for k, t in named.items()})

        followed = {("folder",): source.of_folder}
        followed |= {("bucket",): source.of_bucket} if source.bucket else {}
        read_at = {key: each.read_at or 0 for key, each in followed.items()}
        yield _gauge(
            "read_timestamp_seconds", "The last read that got to its end", "source", read_at
        )
        faults = {key: len(each.troubles) for key, each in followed.items()}
        yield _gauge("read_faults", "Faults in the last read, or its lateness", "source", faults)


def _gauge(
    name: str, meaning: str, labels: str, values: Mapping[Any, float | None]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"job_wrapper_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        if value is not None:
            gauge.add_metric(key, float(value))
    return gauge
