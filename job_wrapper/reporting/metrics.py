"""A run's metrics, as a table for people and as tidy rows for programs."""

from collections.abc import Iterator
from typing import Any

from job_wrapper.record.metric import Metric
from job_wrapper.record.metric_units import format_value
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Summary
from job_wrapper.units import first_few

HEADERS = ("METRIC", "VALUE", "BETTER", "SAMPLES")

_OF_THE_RUN = ("run_id", "name", "status", "commit", "branch", "started_at")


def rows_of(record: RunRecord, line: Summary) -> Iterator[dict[str, Any]]:
    """docs/metrics.schema.json describes a row."""
    run = {key: getattr(line, key) for key in _OF_THE_RUN}
    for each in record.metrics:
        yield run | {
            "metric": each.name,
            "value": each.value,
            "unit": each.unit,
            "better": each.better,
            "samples": each.samples,
        }


def cells_of(metric: Metric) -> tuple[str, ...]:
    spread = ""
    if samples := metric.samples:
        low, high = (format_value(each, metric.unit) for each in (min(samples), max(samples)))
        spread = f"{len(samples)}, from {low} to {high}"
    return metric.name, format_value(metric.value, metric.unit), metric.better or "", spread


def unjudged_hint(record: RunRecord) -> str | None:
    # Ray's workloads add `last_update`, which is a time of day.
    names = [name for name in record.measured.unjudged if not name.endswith("last_update")]
    if not names:
        return None
    return (
        f"Not judged for regressions: {first_few([name[:100] for name in names])}. "
        "Declare which way is better in the suite, as in "
        "`metrics: {NAME: {better: higher}}`, or `lower`, or `none`."
    )
