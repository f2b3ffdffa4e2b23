"""From a job to the files and the secret variables that carry it to another machine."""

import functools
import hashlib
import importlib.util
import io
import json
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote

from job_wrapper.backends.contract import Job
from job_wrapper.backends.kit import boot, log_protocol
from job_wrapper.backends.kit.working_dir import (
    SecretFilter,
    is_executable,
    masker_for,
    open_source,
    reading_working_dir,
)
from job_wrapper.masking.secrets import looks_secret
from job_wrapper.record.context import Origin
from job_wrapper.wrapper.checkout import with_checkout
from uploaders import parse_uri

# A name for the kit's folder, where it has to share the working directory.
FOLDER = ".job-wrapper"
LOG_RECORD_BYTES = 4 << 20

_CARRIER = "JOB_WRAPPER_SECRET_"
_SDK_FOR = {"s3": "s3", "gs": "gcs"}
_WRAPPER = re.compile(
    r"job_wrapper/(__init__|deadline|errors|units|(formats|record|masking|store|wrapper)/.*)\.py"
    r"|job_wrapper/backends/kit/(log_protocol|remote)\.py"
    r"|(uploaders|structlog|psutil)/(?!tests/).*\.(py|so)|typing_extensions\.py"
)
# Of some 400 services, an upload needs S3 and those that hand out credentials.
_NOT_FOR_UPLOADS = re.compile(
    r"(boto3|botocore)/data/(?!(s3|sts|sso|sso-oidc|signin)/)[^/]+/.*|.*/examples-1\.json"
    r"|boto3/examples/.*|dateutil/zoneinfo/.*\.gz|\.\..*|.*\.(pyc|pyi|proto|pth)|.*/RECORD"
)


@dataclass(frozen=True)
class Kit:
    """What a back end sends for one job. No secret of the job is in `files`.

    `files` has start.sh, plan.json and wrapper.zip (under 500 KiB together), and may have sdk.zip
    (about 1.5 MiB for S3, 8 MiB for GCS) and work.zip.
    """

    files: dict[str, bytes] = field(repr=False)
    # Variables that the job must be given. They are for `submit`; `render` has `masked_secrets`.
    secrets: dict[str, str] = field(repr=False)

    @property
    def masked_secrets(self) -> dict[str, str]:
        return dict.fromkeys(self.secrets, "***")

    def describe(self) -> dict[str, Any]:
        """Return what a dry run shows: the plan in full, and each file's size and digest."""
        files = {
            name: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for name, content in self.files.items()
        }
        return {"files": files, "plan.json": json.loads(self.files["plan.json"])}


def entry_command(folder: str) -> list[str]:
    """The command that starts the kit in `folder`. In shell text, put `exec` before it."""
    return ["sh", f"{folder}/start.sh"]


def stop_seconds(job: Job) -> int:
    """The least time that a platform must allow between its SIGTERM and its SIGKILL."""
    return math.ceil(job.plan.grace) + 25


def pack(
    job: Job,
    *,
    working_dir: str | None = None,
    log_record_limit: int = LOG_RECORD_BYTES,
    most_work_bytes: float = math.inf,
    secret_filter: SecretFilter | None = None,
) -> Kit:
    """Make the job's kit, or raise Refusal. It only reads files, so `render` may call it.

    `working_dir` is where the platform puts the test's folder, which may be `.`. Without it, the
    folder travels as work.zip, less what .gitignore lists, and is removed after the run.
    As soon as that is larger than `most_work_bytes`, OverflowError is raised.
    A back end that sends the folder itself takes its files from a `SecretFilter`, and passes that
    here, so that the run's summary says which were masked or held back.

    A job that uploads to a bucket is sent the store's SDK. A job whose plan has been stripped of
    its `destinations` needs none: the runner uploads what comes back.

    `log_record_limit` is how much of the record, zipped, may return through the log when no bucket
    has taken it. It grows by a third there. 0 turns that off.
    """
    plan, masker = job.plan, masker_for(job)
    secret_filter = secret_filter or SecretFilter(job)
    members = secret_filter.working_dir() if working_dir is None else {}
    plain, secrets = split_variables(job)
    # Ray and Kubernetes expand a `$` in a variable, so such a secret also travels encoded.
    carried = {name: f"{_CARRIER}{i}" for i, name in enumerate(secrets) if "$" in secrets[name]}
    secrets |= {carrier: _encode(secrets[name]) for name, carrier in carried.items()}

    steps, carried_commands = list(plan.steps), []
    for index, step in enumerate(steps):
        if (masked := masker.mask_text(step.command)) != step.command:
            carrier = f"{_CARRIER}COMMAND_{index}"
            carried_commands.append((index, carrier))
            secrets[carrier], steps[index] = _encode(step.command), replace(step, command=masked)

    # Only this machine knows the build, the commit and the branch.
    origin = with_checkout(plan.origin, plan.working_dir or ".", os.environ)
    sdk = _SDK_FOR.get(parse_uri(root).scheme) if (root := plan.destinations.root) else None
    sent = replace(
        plan,
        name=masker.mask_name(plan.name),
        prepare=tuple(steps[:-1]),
        workload=steps[-1],
        working_dir=working_dir,
        origin=Origin.from_json(origin.as_json(masker.mask_values)),
        warnings=tuple(map(masker.mask_text, secret_filter.notices)),
    )
    settings = {
        "plan": asdict(sent),
        "variables": plain,
        "secrets": list(secrets),
        "carried_variables": carried,
        "carried_commands": carried_commands,
        "backstop": _backstop(job),
        "sdk": sdk,
        "log_record_limit": min(log_record_limit, log_protocol.MOST_RECORD_BYTES),
    }
    start = Path(__file__).with_name("start.sh").read_text()
    files = {
        "start.sh": start.replace("@REFUSAL@", log_protocol.refusal_start(job.run_id)).encode(),
        "plan.json": json.dumps(settings).encode(),
        "wrapper.zip": wrapper_zip(),
    }
    if sdk:
        files["sdk.zip"] = sdk_zip(sdk)
    if working_dir is None:
        files["work.zip"] = make_zip(members, most_work_bytes)
    return Kit(files, secrets)


def split_variables(job: Job) -> tuple[dict[str, str], dict[str, str]]:
    """The plain variables, which the kit sets by itself, and the secret ones, which it cannot."""
    masker = masker_for(job)
    secret = {
        name: value
        for name, value in job.variables.items()
        if value
        and (
            name in job.plan.secret_variables
            or looks_secret(name, value)
            or masker.mask_text(value) != value
        )
    }
    return {name: value for name, value in job.variables.items() if name not in secret}, secret


def _backstop(job: Job) -> int:
    """The seconds until the wrapper's own alarm, or 0 for none. A live runner stops it earlier."""
    if job.time_limit is None:
        return 0
    return min(math.ceil(job.time_limit) + stop_seconds(job), 2**31 - 1)


def _encode(text: str) -> str:
    return quote(os.fsencode(text), safe="")


def make_zip(members: Mapping[str, Path | bytes], most_bytes: float = math.inf) -> bytes:
    """Zip reproducibly. Raises OverflowError as soon as the result passes `most_bytes`."""
    buffer = io.BytesIO()
    with reading_working_dir(), zipfile.ZipFile(buffer, "w") as archive:
        for name, given in sorted(members.items()):
            info = zipfile.ZipInfo(name)
            info.external_attr = (0o100755 if is_executable(given) else 0o100644) << 16
            is_packed = name.endswith((".zip", ".gz"))
            info.compress_type = zipfile.ZIP_STORED if is_packed else zipfile.ZIP_DEFLATED
            with open_source(given) as source, archive.open(info, "w") as target:
                while chunk := source.read(1 << 20):
                    target.write(chunk)
                    if buffer.tell() > most_bytes:
                        raise OverflowError
    if buffer.tell() > most_bytes:
        raise OverflowError
    return buffer.getvalue()


@functools.cache
def wrapper_zip() -> bytes:
    packages = ("job_wrapper", "uploaders", "structlog", "psutil", "typing_extensions")
    members = {
        name: path.read_bytes()
        for package in packages
        for name, path in _files_of(package)
        if _WRAPPER.fullmatch(name)
    }
    # The real __init__ files import the suite, and with it pydantic.
    members |= {f"job_wrapper/{name}/__init__.py": b"" for name in ("backends", "backends/kit")}
    return make_zip(members | {"__main__.py": Path(boot.__file__).read_bytes()})


@functools.cache
def sdk_zip(store: str) -> bytes:
    return make_zip(
        {
            file.as_posix(): Path(file.locate()).read_bytes()
            for distribution in _with_requirements(boot.SDK_PACKAGES[store])
            for file in distribution.files or ()
            if not _NOT_FOR_UPLOADS.fullmatch(file.as_posix())
        }
    )


def _files_of(module: str) -> Iterator[tuple[str, Path]]:
    spec = importlib.util.find_spec(module)
    assert spec
    origin = Path(str(spec.origin))
    if not spec.submodule_search_locations:
        yield origin.name, origin
        return
    for path in origin.parent.rglob("*.*"):
        yield path.relative_to(origin.parent.parent).as_posix(), path


def _with_requirements(name: str) -> Iterable[metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    waiting = [name]
    while waiting:
        try:
            distribution = metadata.distribution(waiting.pop())
        except metadata.PackageNotFoundError:  # it is for another Python or platform
            continue
        if found.setdefault(distribution.name, distribution) is distribution:
            needed = (text for text in distribution.requires or () if "extra ==" not in text)
            waiting += [re.split(r"[^\w.-]", text)[0] for text in needed]
    return found.values()
