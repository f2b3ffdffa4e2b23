"""hyperfine's `--export-json`.

The wall time is the command or its `--command-name`; beside it are NAME.user, NAME.system and,
where hyperfine measures it, NAME.memory.
"""

from collections.abc import Iterator
from typing import Any

from job_wrapper.formats.files.plain import added_to
from job_wrapper.formats.reader import Document, Reading, Report, first_entry, with_parameters

_CANNOT_RUN = 126  # A shell gives 127 for a missing command, and over 128 for a signal.


def recognises(document: Document) -> bool:
    keys = first_entry(document, "results").keys()
    return {"command", "mean"} <= keys and not keys.isdisjoint({"times", "user", "median"})


def read(document: Document) -> Report:
    report, results = Report("hyperfine"), document.json["results"]
    # A parameter's value may be in a command by chance, as the 1 is in `sleep 0.012`.
    values: dict[tuple[str, str], set[str]] = {}

    def note_values(entry: dict[str, Any]) -> None:
        for key, value in (entry.get("parameters") or {}).items():
            values.setdefault((str(entry["command"]), key), set()).add(str(value))

    def readings(entry: dict[str, Any]) -> Iterator[Reading]:
        command, parameters = str(entry["command"]), entry.get("parameters") or {}
        # A parameter that only `--prepare` uses is not in the command.
        unseen = {
            key: value
            for key, value in parameters.items()
            if str(value) not in command or len(values[command, key]) > 1
        }
        name = with_parameters(command, unseen)
        codes = set(entry.get("exit_codes", ()))
        error = _crash_among(codes)
        times = entry.get("times") or entry.get("median", entry["mean"])
        yield Reading(name, times, "s", error=error)
        for key in ("user", "system"):
            if key in entry:
                yield Reading(f"{name}.{key}", entry[key], "s", error=error)
        if memory := entry.get("memory_usage_byte"):
            yield Reading(f"{name}.memory", memory, "B", "lower", error=error)
        if codes - {0} and not error:
            failed.append(name)

    failed: list[str] = []
    Report("").add(results, note_values)  # A misshapen entry is reported below.
    report.add(results, readings)
    if failed:
        report.remarks.append(f"has the times of commands that failed, such as {failed[0][:200]}")
    report.readings += added_to(document, "results")
    return report


def _crash_among(codes: set[int | None]) -> str | None:
    """Why the times measure nothing, if that is so.

    `--ignore-failure` is meant for a command such as `diff`, which exits 1 when it has worked. It
    also lets through one that was killed, was not found, or failed in only some of its runs.
    """
    if any(code is None or code >= _CANNOT_RUN for code in codes):
        return "the command was killed or could not be run"
    return "the command's runs had different exit codes" if len(codes) > 1 else None
