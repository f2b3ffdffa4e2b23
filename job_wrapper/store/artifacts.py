"""Copying an artifact's files into the record without their secrets, and noting what is not."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from job_wrapper.deadline import Deadline
from job_wrapper.masking.files import Unmaskable, copy_masked, holds_secret, masked_path
from job_wrapper.masking.masker import Masker
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.layout import ARTIFACTS, HELD_BACK
from job_wrapper.store.delivery import Delivery
from job_wrapper.store.folder_walk import Omission, files_below
from job_wrapper.store.workload_files import Stamp, Stamps, artifact_files, stamp_of

_CHANGED: Stamp = [0]  # matches no file


class ArtifactCopier:
    """One pass over an artifact. The paths that it reports are masked."""

    def __init__(
        self, folder: RunFolder, delivery: Delivery, masker: Masker, deadline: Deadline
    ) -> None:
        self._folder, self._delivery = folder, delivery
        self._masker, self._deadline = masker, deadline
        # The files that the record has as they are, or that can be sent from where they are.
        self.taken: list[Path] = []
        # These map a path to the reason why the record lacks it, or has a changed copy.
        self.lost: dict[str, str] = {}
        self.masked: dict[str, str] = {}
        self.ran_out_of_time = False
        self._skipped: dict[str, str] = {}
        self._remarks: list[str] = []
        self._refusal: str | None = None

    def take_new(self, source: Path, base: str, older: Stamps) -> None:
        """Take the files below `source` that do not have the stamps that they had in `older`."""
        new_count = old_count = 0
        for path in artifact_files(source, self._folder, self._omit):
            if (new_count or old_count) and self._is_late:  # even a list of the rest takes time
                self._leave_for_later(source, base, older)
                break
            if path in older and stamp_of(path) == older[path]:
                old_count += 1
            else:
                new_count += 1
                self._take(path, _name_of(path, source, base))
        if self._refusal:
            stays = f"The artifact stays at {source}, with no copy in the record"
            self._remarks.append(f"{stays}: {self._refusal}.")
        elif old_count:
            what = f"{old_count} file(s) in {source} are" if new_count else f"{source} is"
            self._remarks.append(f"{what} older than this run, and so not in its record.")
        elif not (new_count or self.lost):
            self._remarks.append(f"There is no artifact at {source}.")

    def list_folders(self) -> None:
        """Go through the folders that a cancel left. The masker must have the run's secrets."""
        for base in list(self._delivery.unlisted):
            self._list(base)

    def screen_uncopied(self) -> None:
        """Search what is to be sent from where it is. The masker must have the run's secrets."""
        delivery = self._delivery
        for name in sorted(delivery.unscreened & delivery.uncopied.keys()):
            path, stamp = delivery.uncopied[name]
            if self._is_late:
                return
            try:
                # A file that has changed is refused when it is due to be sent.
                if stamp_of(Path(path)) == stamp:
                    self._screen(Path(path), name)
            except Unmaskable as why:
                self._note(self.lost, path, str(why))
                del delivery.uncopied[name]
            except OSError:
                continue
            delivery.unscreened.remove(name)

    def screen_copies(self) -> None:
        """Mask the artifacts in the record. Each original with a secret moves to HELD_BACK."""
        for path in list(files_below(self._folder / ARTIFACTS)):
            name = str(path.relative_to(self._folder.path))
            with contextlib.suppress(Unmaskable):
                if masked_path(name, self._masker) == name and not holds_secret(path, self._masker):
                    continue
            (original := self._folder / HELD_BACK / name).parent.mkdir(parents=True, exist_ok=True)
            self._take(path.rename(original), name)

    def warnings(self) -> Iterator[str]:
        for lead, reasons in (
            ("The artifact is incomplete: it lacks", self.lost),
            ("The record has a masked copy of", self.masked),
            ("The artifact leaves out", self._skipped),
        ):
            if reasons:
                path, why = next(iter(reasons.items()))
                more = f" and {len(reasons) - 1} more" if len(reasons) > 1 else ""
                yield f"{lead} {path} ({why}){more}."
        yield from self._remarks

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline()

    def _take(self, path: Path, name: str) -> None:
        safe_name = masked_path(name, self._masker)
        if safe_name != name:
            safe_name = _first_free(safe_name, self._folder)
        try:
            was_masked = copy_masked(path, self._folder / safe_name, self._masker, self._deadline)
        except Unmaskable as why:
            self._note(self.lost, path, str(why))
        except OSError as error:
            self._refusal = error.strerror
            self._leave_uncopied(path, name, stamp_of(path))
        else:
            if was_masked or safe_name != name:
                self._note(self.masked, path, "it holds a secret")
            else:
                self.taken.append(path)

    def _screen(self, path: Path, name: str) -> None:
        if holds_secret(path, self._masker, self._deadline):
            copy_masked(path, self._folder / name, self._masker, self._deadline)
            self._note(self.masked, path, "it holds a secret")
            del self._delivery.uncopied[name]

    def _leave_uncopied(self, path: Path, name: str, stamp: Stamp | None) -> None:
        if self._can_be_noted(path):
            self.taken.append(path)
            self._delivery.uncopied[name] = os.path.abspath(path), stamp
            if self._masker.secrets:
                self._delivery.unscreened.add(name)

    def _leave_for_later(self, source: Path, base: str, older: Stamps) -> None:
        self._refusal = "there was no time left"
        if self._can_be_noted(source):
            last_old_change = max((stamp[-1] for stamp in older.values() if stamp), default=0)
            place = os.path.abspath(source), time.time(), last_old_change / 1e9
            self._delivery.unlisted[base], self.ran_out_of_time = place, True
            if self._masker.secrets:
                self._delivery.unscreened.add(f"{base}/")

    def _can_be_noted(self, path: Path) -> bool:
        """The account of what is left to send must not keep a secret either."""
        whole = os.path.abspath(path)
        if masked_path(whole, self._masker) == whole:
            return True
        self._note(self.lost, path, "it could not be copied, and its name holds a secret")
        return False

    def _list(self, base: str) -> None:
        """Turn a folder that is still there into the files that have no copy."""
        source, ended_at, last_old_change = self._delivery.unlisted[base]
        for path in artifact_files(Path(source), self._folder, self._omit):
            if self._is_late:
                return
            name, stamp = _name_of(path, Path(source), base), stamp_of(path)
            if not stamp or stamp[-1] / 1e9 <= last_old_change or (self._folder / name).exists():
                continue
            if stamp[-2] / 1e9 > ended_at:
                self._leave_uncopied(path, name, _CHANGED)
            elif masked_path(name, self._masker) != name:
                self._take(path, name)
            else:
                self._leave_uncopied(path, name, stamp)
        if os.path.isdir(source):
            del self._delivery.unlisted[base]
            self._delivery.unscreened.discard(f"{base}/")

    def _omit(self, omission: Omission) -> None:
        self._note(self.lost if omission.is_a_loss else self._skipped, omission.path, omission.why)

    def _note(self, reasons: dict[str, str], path: Path | str, why: str) -> None:
        reasons[masked_path(str(path), self._masker)] = why


def _name_of(path: Path, source: Path, base: str) -> str:
    """The name that a file gets in the record."""
    return base if path == source else f"{base}/{path.relative_to(source)}"


def _first_free(name: str, folder: RunFolder) -> str:
    """Number a masked name that is taken, since two names may differ only in their secrets."""
    candidate, number = name, 1
    while os.path.lexists(folder / candidate):
        number += 1
        candidate = f"{name}.{number}"
    return candidate
