"""hyperfine's `--export-json`.

The wall time is the command or its `--command-name`; beside it are NAME.user, NAME.system and,
where hyperfine measures it, NAME.memory.
"""

from collections.abc import Iterator
from typing import Any

from job_wrapper.formats.files.plain import added_to
from job_wrapper.formats.reader import Document, Reading, Report, first_entry, with_parameters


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
        yield Reading(name, entry.get("times") or entry.get("median", entry["mean"]), "s")
        for key in ("user", "system"):
            if key in entry:
                yield Reading(f"{name}.{key}", entry[key], "s")
        if memory := entry.get("memory_usage_byte"):
            yield Reading(f"{name}.memory", memory, "B", "lower")
        if any(code != 0 for code in entry.get("exit_codes", ())):
            failed.append(name)

    failed: list[str] = []
    Report("").add(results, note_values)  # A misshapen entry is reported below.
    report.add(results, readings)
    if failed:
        report.remarks.append(f"has the times of commands that failed, such as {failed[0][:200]}")
    report.readings += added_to(document, "results")
    return report
