"""A run's record, as everything above the wrapper reads it.

A folder may come from a store, another tool or a disk that filled up, so each part is checked
against its type, once, when it is first used. What does not fit is left out and named in `faults`.
The types are plain dataclasses, so that the wrapper can write them without loading pydantic.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Container
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from job_wrapper.formats.findings import find_metrics
from job_wrapper.formats.reader import LARGEST_FILE
from job_wrapper.record import layout
from job_wrapper.record.case import Case
from job_wrapper.record.context import Context, Purpose, RecordedTest
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.metric import Declarations, Measured, Metric
from job_wrapper.record.paired import PairedResult
from job_wrapper.record.parts import (
    OutputList,
    Provenance,
    Samples,
    Snapshot,
    StageRecord,
    StageState,
)
from job_wrapper.record.summary import Summary
from job_wrapper.record.verdict import Verdict
from job_wrapper.units import finite

Part = TypeVar("Part")

DURATION = "workload_time_taken"
RUNNING = "running"  # the status of a run that has no outcome yet

_SHOWN_WHOLE = [name for name in (*layout.RECORD, *layout.TELEMETRY) if name != layout.MEASURED]
_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class RunRecord:
    def __init__(self, folder: RunFolder, summary: Summary | None = None) -> None:
        """Give `summary` if the folder's own is not final yet. Raises OSError or ValueError."""
        self.folder = folder
        self.summary = summary or checked_summary(folder.summary())
        self.faults: list[str] = []

    @property
    def run_id(self) -> str:
        return self.summary.run_id

    @property
    def name(self) -> str:
        return self.summary.name

    @cached_property
    def context(self) -> Context:
        return self._check(layout.CONTEXT, Context, _upgraded(self._stored_context)) or Context()

    @cached_property
    def provenance(self) -> Provenance | None:
        """Where the run came from, or None if it was made on this machine."""
        note = self._read(layout.PROVENANCE)
        if note is None and isinstance(self._stored_context, dict):
            note = self._stored_context.get("ingested")  # where formats 1 and 2 keep it
        return self._check(layout.PROVENANCE, Provenance, note)

    @cached_property
    def stored_verdict(self) -> Verdict | None:
        """The verdict that `evaluate` gave a suite's test. A plain `run` has none."""
        return self._check(layout.VERDICT, Verdict, Verdict.fields_of(self._read(layout.VERDICT)))

    @property
    def verdict(self) -> Verdict:
        """The stored verdict, or else the one that the outcome implies."""
        is_soak = self.context.limits.timeout_is_a_pass
        return self.stored_verdict or Verdict.of_outcome(self.summary, is_soak)

    @property
    def status(self) -> str:
        is_running = self.summary.outcome is None and not self.stored_verdict
        return RUNNING if is_running else self.verdict.status.value

    @cached_property
    def results(self) -> Any:
        """Whatever JSON the workload wrote, or None."""
        return self._read(layout.RESULTS)

    @cached_property
    def cases(self) -> list[Case]:
        return self._load(layout.CASES, list[Case]) or []

    @cached_property
    def stages(self) -> list[StageRecord]:
        return self._load(layout.STAGES, list[StageRecord]) or []

    @cached_property
    def paired(self) -> PairedResult | None:
        return self._load(layout.PAIRED, PairedResult)

    @cached_property
    def snapshot(self) -> Snapshot | None:
        return self._load(layout.SNAPSHOT, Snapshot)

    @cached_property
    def outputs(self) -> OutputList | None:
        return self._check(
            layout.OUTPUT_LIST, OutputList, self.folder.read_json(layout.OUTPUT_LIST)
        )

    @cached_property
    def samples(self) -> list[Samples]:
        return self.samples_of(None)

    def samples_of(self, metrics: Container[str] | None) -> list[Samples]:
        """The samples of those metrics, or of all. Asking for fewer spares reading the rest."""
        stored = self._load(layout.METRICS, dict[str, list[dict[str, Any]] | None]) or {}
        wanted = (key for key in stored if metrics is None or key in metrics)
        found = (_samples(key, each) for key in wanted for each in stored[key] or ())
        return [each for each in found if each.points]

    @cached_property
    def measured(self) -> Measured:
        """What the workload reported. A record that stores none gets it from its other parts."""
        faults = len(self.faults)
        stored = self._load(layout.MEASURED, Measured)
        is_damaged = len(self.faults) > faults
        if stored and not is_damaged:
            return stored
        declared, prefix = self._declared_metrics, self._test.metric_prefix
        found = find_metrics(self._results_file(), (), self.cases, declared, prefix)
        if is_damaged:
            found.gaps.append(f"Its {layout.MEASURED} is damaged.")
        return found

    @cached_property
    def metrics(self) -> list[Metric]:
        """What this run measured itself: a stage that it reused is an earlier run's work."""
        found = self.measured.metrics
        if reused := tuple(f"{stage.name}." for stage in self.stages if stage.reused_from):
            return [each for each in found if not each.name.startswith(reused)]
        seconds = finite(self.summary.workload_time_taken)
        if seconds is None or any(each.name == DURATION for each in found):
            return found
        duration = Metric(DURATION, seconds, "s", "lower")
        return [*found, Declarations(self._declared_metrics).applied_to(duration)]

    @property
    def is_smoke(self) -> bool:
        said_by_ray = isinstance(self.results, dict) and self.results.get("smoke_test") is True
        return said_by_ray or self._test.is_smoke

    @property
    def can_be_rerun(self) -> bool:
        """A command that was read from a log cannot, since its quoting and its limits are lost."""
        is_whole = not self.provenance or self.provenance.is_whole_record
        return bool((self.context.test or self.context.command) and is_whole)

    @property
    def failed_stage(self) -> StageRecord | None:
        """The first stage that did not end well: the one to look at, and to resume from."""
        bad = (StageState.FAILED, StageState.CANCELLED, StageState.LOST)
        return next((stage for stage in self.stages if stage.state in bad), None)

    @property
    def has_its_numbers(self) -> bool:
        """False if a remote job's results or cases did not come back to this machine."""
        is_stranded = layout.RESULTS in self.summary.undelivered
        # Even a run without cases has a file for them.
        needed = {layout.CASES, layout.RESULTS} if is_stranded else {layout.CASES}
        if (self.summary.measurements or {}).keys() - {DURATION}:
            needed.add(layout.MEASURED)
        return needed <= self._files

    def line(self, uri: str | None = None) -> Summary:
        """The summary as dashboards get it. `uri` is the run's place, if the caller knows it.

        An old record lacks the newer keys, and a store may have refused the judged summary.
        """
        line = replace(self.summary, uri=self.summary.uri or uri)
        if line.measurements is None:
            self.context.describe_in(line)
        if line.measurements is None and line.outcome:
            values = {each.name: each.value for each in self.metrics}
            line.set_measurements(values, self._test.limited_names)
        if self.stored_verdict or (line.outcome and not (line.status or self.context.test)):
            line.status, line.exit_code = self.verdict.status.value, self.verdict.exit_code
        return line

    def as_json(self) -> dict[str, Any]:
        """The summary with each part as it is stored, so that nothing is hidden by our types."""
        parts = {name.removesuffix(".json"): self._read(name) for name in _SHOWN_WHOLE}
        return {**json.loads(self.line().to_json()), **parts, "cases": parts["cases"] or []}

    @property
    def _test(self) -> RecordedTest:
        return self.context.test or RecordedTest()

    @cached_property
    def _declared_metrics(self) -> dict[str, Any]:
        with contextlib.suppress(ValueError):  # Another version may have written them.
            Declarations(self._test.declared_metrics)
            return self._test.declared_metrics
        return {}

    @cached_property
    def _files(self) -> set[str]:
        """One listing costs less than a failed `open` for each part that a run lacks."""
        try:
            return set(os.listdir(self.folder.path))
        except OSError:  # it was pruned a moment ago
            return set()

    @cached_property
    def _stored_context(self) -> Any:
        return self._read(layout.CONTEXT)

    def _results_file(self) -> list[tuple[str, bytes]]:
        try:
            with (self.folder / layout.RESULTS).open("rb") as file:
                size = min(os.fstat(file.fileno()).st_size, LARGEST_FILE + 1)
                return [("The results file", file.read(size))]
        except OSError:
            return []

    def _read(self, name: str) -> Any:
        if name not in self._files:
            return None
        if (value := self.folder.read_json(name)) is None:
            self.faults.append(f"{name} cannot be read as JSON, so it is left out")
        return value

    def _load(self, name: str, kind: type[Part]) -> Part | None:
        return self._check(name, kind, self._read(name))

    def _check(self, name: str, kind: type[Part], value: Any) -> Part | None:
        """The value as that type, less each key or item that does not fit it."""
        while value is not None:
            try:
                part: Part = _adapter(kind).validate_python(value)
                return part
            except ValidationError as error:
                misfits = {each["loc"][0] for each in error.errors() if each["loc"]}
                if (fault := f"{name} has an unexpected shape") not in self.faults:
                    self.faults.append(fault)
                value = _without(misfits, value)
        return None


def checked_summary(summary: Summary) -> Summary:
    """Raises ValueError if a field has a value of the wrong type."""
    try:
        _adapter(Summary).validate_python(summary, strict=True)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise ValueError(f"its {key} cannot be {json.dumps(vars(summary)[key])[:40]}") from None
    return summary


def _upgraded(context: Any) -> Any:
    """Formats 1 and 2 have no `purpose`, and mark such runs by the start of their invocation."""
    if isinstance(context, dict) and str(context.get("invocation")).startswith("bisect-"):
        purpose = Purpose.REPRODUCTION if context.get("rerun_of") else Purpose.BISECT
        return context | {"purpose": purpose}
    return context


def _without(misfits: set[int | str], value: Any) -> Any:
    """The value less those keys or items. None if it has none, as when a key is missing."""
    if isinstance(value, dict) and misfits & value.keys():
        return {key: item for key, item in value.items() if key not in misfits}
    if isinstance(value, list) and misfits:
        return [item for at, item in enumerate(value) if at not in misfits]
    return None


def _samples(metric: str, series: dict[str, Any]) -> Samples:
    """Read a series in Prometheus's form: labels, and pairs of a time and a number as text."""
    labels, values = series.get("metric"), series.get("values")
    instance = labels.get("instance") if isinstance(labels, dict) else None
    pairs = values if isinstance(values, list) else ()
    numbers = (map(finite, pair) for pair in pairs if isinstance(pair, list) and len(pair) == 2)
    points = [(when, value) for when, value in numbers if when is not None and value is not None]
    return Samples(metric, None if instance is None else str(instance), points)
