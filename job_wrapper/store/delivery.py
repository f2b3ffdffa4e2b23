"""Which files of a run go where, and which have arrived. delivery.json keeps the account."""

import contextlib
import os
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from job_wrapper.deadline import Deadline, no_deadline, within
from job_wrapper.errors import UNDELIVERED, Refusal
from job_wrapper.record import layout
from job_wrapper.record.files import replace_file, to_json_bytes
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.home import path_segment
from job_wrapper.record.log import join_log
from job_wrapper.record.summary import Summary
from job_wrapper.store.workload_files import Stamp, stamp_of
from job_wrapper.units import first_few
from uploaders import Courier, Result, Task, parse_uri

OnRetry = Callable[[Task, str], None]

_PROBE_SECONDS = 15
_REFRESH_SECONDS = 10
_REMOVAL_SECONDS = 2


@dataclass(frozen=True)
class Destinations:
    """The URIs to send to. `root` gets the whole run folder; Ray's tools name the other objects."""

    root: str | None = None
    results: str | None = None
    metrics: str | None = None
    summary: str | None = None
    artifact: str | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Upload(NamedTuple):
    """One file and one of the places where it is due."""

    name: str  # in the run's folder
    uri: str


class Delivery:
    """The account of one run's uploads."""

    def __init__(self, folder: RunFolder, name: str, destinations: Destinations) -> None:
        self._folder, self._name = folder, name
        self.destinations = destinations
        self._delivered: set[str] = set()
        # Objects that show a run under way. They have names of their own, so that a late one can
        # never replace a final file, and so that a store that forbids overwriting still works.
        self.checkpoints: set[str] = set()
        # Artifacts that could not be copied into the folder: where they are, and how they looked.
        self.uncopied: dict[str, tuple[str, Stamp | None]] = {}
        # Folders that a cancel left no time to go through: where they are, when that was, and
        # the time before which a file in them is not the run's.
        self.unlisted: dict[str, tuple[str, float, float]] = {}
        # What may hold one of the run's secrets. It is not sent until it has been searched.
        self.unscreened: set[str] = set()
        # Files that the disk refused. They can still be sent from memory.
        self.unsaved: dict[str, bytes] = {}
        # What an earlier summary lists as undelivered, even if the file or its address is gone.
        self._owed: set[str] = set()
        self._without_verdict: set[str] = set()  # Summaries that arrived before the run was judged.

    @classmethod
    def load(cls, folder: RunFolder, summary: Summary) -> "Delivery":
        """Without a readable account there are no destinations, and what is owed stays pending."""
        account = folder.read_json(layout.DELIVERY)
        try:
            delivery = cls(folder, summary.name, Destinations(**account["destinations"]))
            delivery.stores()  # raises if a URI is damaged
            delivery._delivered = set(account["delivered"])
            delivery.checkpoints = set(account["evidence"])
            delivery.uncopied = dict(account["uncopied"])
            delivery.unlisted = {
                # Version 0.2 kept only the first two.
                name: (place[0], place[1], place[2] if place[2:] else 0)
                for name, place in account["unlisted"].items()
            }
            delivery.unscreened = set(account.get("unscreened", ()))
        except (TypeError, KeyError, ValueError, AttributeError, IndexError):
            delivery = cls(folder, summary.name, Destinations())
            if (folder / layout.DELIVERY).exists():
                delivery._owed.add(layout.SUMMARY)
                if (folder / layout.SECRETS_CHECK).exists():
                    delivery.unscreened.update((layout.RESULTS, layout.MEASURED))
        delivery._owed.update(summary.undelivered)
        return delivery

    def save(self) -> None:
        """Write the account of the delivery, or raise OSError."""
        if self.destinations or self.uncopied or self.unlisted or self.unscreened:
            account = {
                "destinations": vars(self.destinations),
                "delivered": sorted(self._delivered),
                "evidence": sorted(self.checkpoints),
                "uncopied": self.uncopied,
                "unlisted": self.unlisted,
                "unscreened": sorted(self.unscreened),
            }
            replace_file(self._folder / layout.DELIVERY, to_json_bytes(account))

    @property
    def run_uri(self) -> str | None:
        """The run's own folder in the store."""
        root = self.destinations.root
        return root and str(parse_uri(root).child(path_segment(self._name), self._folder.run_id))

    def stores(self) -> frozenset[tuple[str, str]]:
        """The scheme and bucket of each destination."""
        places = map(parse_uri, filter(None, vars(self.destinations).values()))
        return frozenset((place.scheme, place.bucket) for place in places)

    def summary_uris(self) -> list[str]:
        mirrored = self.run_uri and f"{self.run_uri}/{layout.SUMMARY}"
        return [uri for uri in (mirrored, self.destinations.summary) if uri]

    def note_checkpoint(self, name: str) -> str | None:
        """Return the URI of that file's checkpoint, which is removed when the run has arrived."""
        name = layout.checkpoint_name(name)
        if self.run_uri:
            uri = f"{self.run_uri}/{name}"
        elif beside := self.destinations.summary:
            uri = f"{beside.rpartition('/')[0]}/{self._folder.run_id}.{name}"
        else:
            return None
        self.checkpoints = self.checkpoints | {uri}  # Another thread may be reading the old set.
        return uri

    def checkpoint_tasks(self, documents: Mapping[str, bytes]) -> list[Task]:
        """The tasks that store the documents, by their names, as checkpoints."""
        uris = {name: self.note_checkpoint(name) for name in documents}
        return [Task("put", uri, data=documents[name]) for name, uri in uris.items() if uri]

    def summary_tasks(self, summary: Summary) -> list[Task]:
        line = summary.to_json().encode()
        return [Task("put", uri, data=line) for uri in self.summary_uris()]

    def probes(self) -> list[Task]:
        """A test of each place that we will write to."""
        places = self.destinations
        uris = [*self.summary_uris(), places.results, places.metrics, places.artifact]
        return [Task("probe", uri) for uri in uris if uri]

    def require_writable(self, upload_timeout: float, deadline: Deadline = no_deadline) -> None:
        """Try each place before anything starts. Raises Refusal."""
        deadline = within(min(upload_timeout, _PROBE_SECONDS), deadline)
        with Courier() as courier:
            errors = errors_in(courier.run(self.probes(), deadline))
        if errors:
            causes = "; ".join(describe_failures(errors))
            raise Refusal(f"--require-upload: nothing was started. {causes}", UNDELIVERED)

    def pending(self) -> list[str]:
        """The names of what is still to be sent, the summary included."""
        if not self.destinations:
            return sorted(name for name in self._owed if (self._folder / name).exists())
        unsent_summary = set(self.summary_uris()) - self._delivered
        # A stage that has arrived since our summary was saved has made that summary untrue.
        stages = [
            entry
            for entry, pending, undelivered in self._stages()
            if pending or (entry in self._owed and not undelivered)
        ]
        files = self._undelivered(list(self._uploads()))
        return files + stages + [layout.SUMMARY] * bool(unsent_summary)

    def update(self, summary: Summary) -> None:
        """Make the summary say what has arrived."""
        if not self.destinations:
            return
        before, uploads = summary.to_json(), list(self._uploads())
        for entry, pending, undelivered in self._stages():
            (self._owed.add if pending or undelivered else self._owed.discard)(entry)

        def has_arrived(name: str, said: bool | None) -> bool | None:
            uris = {upload.uri for upload in uploads if upload.name.split("/")[0] == name}
            # A file that only another machine had: what its wrapper said still holds.
            return uris <= self._delivered if uris else said

        summary.uploaded_results = has_arrived(layout.RESULTS, summary.uploaded_results)
        summary.uploaded_metrics = has_arrived(layout.METRICS, summary.uploaded_metrics)
        gone = self._owed - {layout.SUMMARY} - {_entry(upload.name) for upload in uploads}
        if layout.LEFT_OUT in self.unsaved or (self._folder / layout.LEFT_OUT).exists():
            summary.uploaded_artifact = False
            gone.add(f"{layout.ARTIFACTS}/")
        elif any(layout.is_users_artifact(name) for name, _ in uploads):
            summary.uploaded_artifact = has_arrived(layout.ARTIFACTS, summary.uploaded_artifact)
        summary.undelivered = sorted({*self._undelivered(uploads), *gone})
        if summary.to_json() != before:
            self._delivered -= set(self.summary_uris())

    def take_over(self, summary: Summary, *, is_stored: bool) -> None:
        """Go on from the summary of a wrapper on another machine, whose files are now here."""
        self._owed = set(summary.undelivered)
        self._delivered = {uri for name, uri in self._uploads() if _entry(name) not in self._owed}
        self._delivered.update(self.summary_uris() if is_stored else ())

    def send_files(
        self,
        courier: Courier,
        deadline: Deadline,
        on_retry: OnRetry | None = None,
        tried: Container[str] = (),
    ) -> dict[str, str]:
        """Send all but the summary and the URIs `tried`. Return the cause for each that failed."""
        join_log(self._folder)
        tasks, errors = [], {}
        for name, uri in self._uploads():
            if uri in self._delivered or uri in tried or name in self.unscreened:
                continue
            path, stamp = self.uncopied.get(name, (str(self._folder / name), None))
            if name.endswith("/"):
                errors[uri] = "there was no time to list the folder"
            elif name in self.unsaved:
                tasks.append(Task("put", uri, data=self.unsaved[name]))
            elif stamp and stamp_of(Path(path)) != stamp:
                errors[uri] = f"{path} has changed since the run, and the record has no copy"
            else:
                tasks.append(Task("put", uri, path=path))
        return errors | self._send(tasks, courier, deadline, on_retry)

    def note_change(self, name: str) -> None:
        """The file is due again, although an earlier form of it has arrived."""
        self._delivered -= {upload.uri for upload in self._uploads() if upload.name == name}

    def unscreened_uris(self) -> list[str]:
        return [uri for name, uri in self._uploads() if name in self.unscreened]

    def note_verdict(self) -> None:
        self._without_verdict = self._delivered.intersection(self.summary_uris())

    def finish(
        self, summary: Summary, courier: Courier, deadline: Deadline, on_retry: OnRetry | None
    ) -> dict[str, str]:
        """Send the summary, whose arrival tells the store's readers that the run is over."""
        tasks = self.summary_tasks(summary)
        due = [task for task in tasks if task.uri not in self._delivered]
        unjudged = [task for task in tasks if task.uri in self._without_verdict and task not in due]
        self._without_verdict = set()
        errors = self._send(due, courier, deadline, on_retry)
        # A store may forbid overwriting, and its readers take the verdict from verdict.json.
        # So a failure to add the verdict to a summary that has arrived leaves nothing owed.
        if unjudged:
            courier.run(unjudged, within(_REFRESH_SECONDS, deadline))
        # Readers prefer the whole record to any checkpoints that stay.
        if self.checkpoints and not self.pending():
            removals = [Task("delete", uri) for uri in self.checkpoints]
            results = courier.run(removals, within(_REMOVAL_SECONDS, deadline))
            self.checkpoints = set(errors_in(results))
        with contextlib.suppress(OSError):  # At worst, `upload` sends the summary again.
            self.save()
        return errors

    def _send(
        self, tasks: list[Task], courier: Courier, deadline: Deadline, on_retry: OnRetry | None
    ) -> dict[str, str]:
        results = courier.run(tasks, deadline, on_retry) if tasks else []
        self._delivered |= {str(result.task.uri) for result in results if not result.error}
        return errors_in(results)

    def _stages(self) -> Iterator[tuple[str, list[str], list[str]]]:
        """Each stage's entry in `undelivered`, what its run has yet to send, and all it lacks."""
        for name, run in self._folder.stage_runs().items():
            with contextlib.suppress(OSError, ValueError):
                summary = run.summary()
                yield f"stages/{name}", Delivery.load(run, summary).pending(), summary.undelivered

    def _undelivered(self, uploads: list[Upload]) -> list[str]:
        return sorted({_entry(name) for name, uri in uploads if uri not in self._delivered})

    def _uploads(self) -> Iterator[Upload]:
        if not self.destinations:
            return
        own_uri = {
            layout.RESULTS: self.destinations.results,
            layout.METRICS: self.destinations.metrics,
        }
        documents = [
            n for n in layout.DOCUMENTS if n in self.unsaved or (self._folder / n).exists()
        ]
        artifacts = sorted(
            {*self._copied_artifacts(), *self.uncopied, *(f"{name}/" for name in self.unlisted)}
        )
        if self.destinations.artifact:
            # One file becomes the object itself; a folder's files go below it.
            for name in filter(layout.is_users_artifact, artifacts):
                own_uri[name] = "/".join([self.destinations.artifact, *name.split("/")[2:]])
        run_uri = self.run_uri
        for name in documents + artifacts:
            if uri := own_uri.get(name):
                yield Upload(name, uri)
            if run_uri:
                yield Upload(name, f"{run_uri}/{name}")

    def _copied_artifacts(self) -> Iterator[str]:
        # Strings are faster than paths, and this runs several times over thousands of files.
        root = str(self._folder.path)
        for parent, _, files in os.walk(self._folder / layout.ARTIFACTS):
            yield from (f"{parent[len(root) + 1 :]}/{name}" for name in files)


def _entry(name: str) -> str:
    """A file's entry in `undelivered`, which has no room for each file of an artifact."""
    return f"{layout.ARTIFACTS}/" if "/" in name else name


def errors_in(results: list[Result]) -> dict[str, str]:
    return {str(result.task.uri): result.error for result in results if result.error}


def describe_failures(errors: dict[str, str]) -> list[str]:
    """One sentence for each cause, however many files it stopped."""
    uris_by_cause: dict[str, list[str]] = {}
    for uri, cause in errors.items():
        uris_by_cause.setdefault(cause.replace(uri, "it"), []).append(uri)
    return [
        f"Could not write {first_few(uris, 1)}: {cause}"
        for cause, uris in list(uris_by_cause.items())[:5]
    ]
