"""What is sent for a job: the CreateTrainingJob request, the kit, the code and the inputs."""

import contextlib
import functools
import json
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import botocore
import botocore.session

from job_wrapper.backends.contract import Job, bad_config
from job_wrapper.backends.kit.packing import LOG_RECORD_BYTES, Kit, entry_command, make_zip, pack
from job_wrapper.backends.kit.working_dir import SecretFilter, is_executable, reading_working_dir
from job_wrapper.backends.sagemaker import instance
from job_wrapper.backends.sagemaker.instance import CHANNELS, LAUNCH_CHANNEL
from job_wrapper.backends.sagemaker.resources import Resources, job_name
from job_wrapper.backends.sagemaker.storage import Folder
from job_wrapper.record.home import path_segment
from job_wrapper.store.delivery import Destinations
from job_wrapper.units import format_size

RUN_TAG = "job-wrapper:run-id"
_LONGEST_RUN = 28 * 24 * 3600
_SHORTEST_PENDING = 7200  # in boto3 1.36; 1.45 takes 1800
# SageMaker kills a stopped job after 120 s, with no setting for it, and the record needs its share.
LONGEST_CANCEL_GRACE = 95
_MOST_SECRET_BYTES = 1 << 16


@dataclass(frozen=True)
class Payload:
    folders: dict[str, Folder]  # by channel
    executables: list[str]


def state_name(job: Job) -> str | None:
    """Name the test's saved state. A smoke run has its own, or a full run would take it up."""
    if not (job.test.sagemaker and job.test.sagemaker.state):
        return None
    return f"{path_segment(job.test.name)}/{'smoke' if job.test.is_smoke else 'full'}"


def build_request(job: Job, resources: Resources, payload: Payload, image: str) -> dict[str, Any]:
    section, storage = resources.section, resources.storage
    # A URI is a prefix, so without its slash `data` would take in `data2` as well.
    sources = {LAUNCH_CHANNEL: f"{storage.launch(job.run_id)}/"}
    sources |= {name: f"{storage.folder(tree.digest)}/" for name, tree in payload.folders.items()}
    sources |= {name: section.named_inputs[name].source for name in resources.s3_inputs}
    sharded = {name for name, given in section.named_inputs.items() if given.sharded}
    tags = {**(section.tags or {}), **job.tags, RUN_TAG: job.run_id}
    request: dict[str, Any] = {
        "TrainingJobName": job_name(job.test.name, job.run_id),
        "RoleArn": resources.role_arn,
        "AlgorithmSpecification": {
            "TrainingImage": image,
            "TrainingInputMode": "File",
            "ContainerEntrypoint": entry_command(str(CHANNELS / LAUNCH_CHANNEL)),
        },
        "InputDataConfig": [_channel(name, uri, name in sharded) for name, uri in sources.items()],
        "OutputDataConfig": {"S3OutputPath": str(storage.output)},
        "ResourceConfig": {
            "InstanceType": section.instance_type,
            "InstanceCount": section.instance_count,
            "VolumeSizeInGB": section.volume_gb,
        },
        "EnableManagedSpotTraining": section.spot,
        "StoppingCondition": _stopping_condition(job, section.spot),
        # Unless told not to, SageMaker writes a profile to S3 that nothing here would read.
        "ProfilerConfig": {"DisableProfiler": True},
        "Tags": [{"Key": key, "Value": value} for key, value in tags.items()],
    }
    if state := state_name(job):
        request["CheckpointConfig"] = {"S3Uri": f"{storage.state(state)}/"}
    if section.subnets and section.security_groups:
        request["VpcConfig"] = {
            "Subnets": [*section.subnets],
            "SecurityGroupIds": [*section.security_groups],
        }
    _check_limits(request, _request_shape(), "")
    return request


def _channel(name: str, uri: str, is_sharded: bool) -> dict[str, Any]:
    distribution = "ShardedByS3Key" if is_sharded else "FullyReplicated"
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": distribution}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _stopping_condition(job: Job, is_spot: bool) -> dict[str, int]:
    if (job.plan.workload.timeout or 0) > _LONGEST_RUN:
        raise bad_config("SageMaker runs a job for at most 28 days; shorten `run.timeout`")
    start = math.ceil(min(job.start_timeout, _LONGEST_RUN))
    # SageMaker's clock runs while it fetches the image and the inputs.
    run = math.ceil(min((job.time_limit or math.inf) + start, _LONGEST_RUN))
    if is_spot:
        return {"MaxRuntimeInSeconds": run, "MaxWaitTimeInSeconds": min(run + start, _LONGEST_RUN)}
    return {"MaxRuntimeInSeconds": run, "MaxPendingTimeInSeconds": max(start, _SHORTEST_PENDING)}


def read_payload(job: Job, resources: Resources) -> Payload:
    inputs = resources.section.named_inputs
    if taken := {instance.LAUNCH_CHANNEL, instance.CODE_CHANNEL} & inputs.keys():
        raise bad_config(f"an input cannot be called {min(taken)!r}, which is job-wrapper's own")
    root = job.test.folder
    local = {name: root / inputs[name].source for name in inputs if name not in resources.s3_inputs}
    folders = {name: _read_folder(path, name, SecretFilter(job)) for name, path in local.items()}
    # Sent with the code as well, a sharded folder would reach every instance whole.
    apart = tuple(f"{os.path.relpath(path, root)}/" for path in local.values())
    sent = SecretFilter(job).working_dir()
    code = {k: v for k, v in sent.items() if not k.startswith(apart)}
    with reading_working_dir():
        # Read now: a file here, such as our own redirected output, may change before it is sent.
        if contents := {name: path.read_bytes() for name, path in code.items()}:
            folders[instance.CODE_CHANNEL] = Folder(contents)  # SageMaker refuses an empty channel
        return Payload(folders, [name for name, path in code.items() if is_executable(path)])


def pack_kit(job: Job, resources: Resources) -> Kit:
    """Pack a kit whose record goes to our storage, as the role may reach no other bucket."""
    records = Destinations(root=str(resources.storage.records(job.run_id)))
    plan = replace(job.plan, destinations=records, longest_cancel_grace=LONGEST_CANCEL_GRACE)
    sent = replace(job, plan=plan)
    # The runner could not tell apart the records of several instances in one log.
    limit = LOG_RECORD_BYTES * (resources.section.instance_count == 1)
    secret_filter = SecretFilter(job)
    secret_filter.working_dir()  # so that the summary names what `read_payload` holds back
    kit = pack(sent, working_dir=".", log_record_limit=limit, secret_filter=secret_filter)
    if (size := len(json.dumps(kit.secrets))) > _MOST_SECRET_BYTES:
        raise bad_config(
            f"the test's secrets take {format_size(size)}; Secrets Manager holds 64KiB"
        )
    return kit


def launch_files(job: Job, resources: Resources, payload: Payload, kit: Kit) -> dict[str, bytes]:
    settings = {
        "region": resources.region,
        "secret": resources.secret_name(job.run_id) if kit.secrets else None,
        "inputs": [*resources.section.named_inputs],
        "executables": payload.executables,
    }
    launcher = {"__main__.py": Path(instance.__file__).read_bytes()}
    launcher |= _secrets_manager_model() if kit.secrets else {}
    return {
        # The kit's script finds a Python and runs the archive beside it, which here is ours.
        "start.sh": kit.files["start.sh"],
        "wrapper.zip": make_zip(launcher),
        "launch.json": json.dumps(settings).encode(),
        **{f"kit/{name}": content for name, content in kit.files.items()},
    }


def _secrets_manager_model() -> dict[str, bytes]:
    """Botocore's data for Secrets Manager. The kit's copy has only what an upload needs."""
    package = Path(botocore.__file__).parent
    paths = package.glob("data/secretsmanager/*/*.json*")
    return {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}


def _read_folder(root: Path, name: str, secret_filter: SecretFilter) -> Folder:
    def refuse(error: OSError) -> None:
        raise error

    files: dict[str, Path] = {}
    try:
        for parent, folders, names in os.walk(root, onerror=refuse, followlinks=True):
            above = {path.resolve() for path in (Path(parent), *Path(parent).parents)}
            folders[:] = [each for each in folders if Path(parent, each).resolve() not in above]
            paths = filter(Path.is_file, (Path(parent, each) for each in names))
            files |= {path.relative_to(root).as_posix(): path for path in paths}
        "".join(files).encode()
        # Data with a file masked or missing would train another model, so it is refused.
        if secret_filter.apply(files, exact=frozenset(files.values())) != files:
            raise bad_config(f"`sagemaker.inputs.{name}`: {secret_filter.notices[0]}")
        tree = Folder(files)
    except OSError as error:
        raise bad_config(f"`sagemaker.inputs.{name}`: {error.filename}: {error.strerror}") from None
    except UnicodeEncodeError:
        raise bad_config(f"`sagemaker.inputs.{name}`: a name in {root} is not UTF-8") from None
    if not files:
        raise bad_config(f"`sagemaker.inputs.{name}`: {root} has no files")
    return tree


@functools.cache
def _request_shape() -> Any:
    model = botocore.session.get_session().get_service_model("sagemaker")
    return model.operation_model("CreateTrainingJob").input_shape


def _check_limits(value: Any, shape: Any, path: str) -> None:
    """Check a request against botocore's model of SageMaker. botocore checks only minima."""
    # Choices go unchecked: the service has instance types that are newer than any SDK.
    size = value if isinstance(value, int) else len(value)
    unit = "" if isinstance(value, int) else " characters" if isinstance(value, str) else " items"
    if size > (most := shape.metadata.get("max", size)):
        raise bad_config(
            f"SageMaker takes at most {most}{unit} for {path}, and this test has {size}"
        )
    if size < (least := shape.metadata.get("min", size)):
        raise bad_config(
            f"SageMaker needs at least {least}{unit} for {path}, and this test has {size}"
        )
    if isinstance(value, dict):
        for key, item in value.items():
            _check_limits(item, shape.members[key], f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check_limits(item, shape.member, f"{path}[{index}]")
    elif isinstance(value, str) and (pattern := shape.metadata.get("pattern")):
        # The patterns are Java's. These are the classes of a tag's.
        pattern = pattern.replace(r"\p{L}", r"\w").replace(r"\p{N}", r"\d").replace(r"\p{Z}", " ")
        with contextlib.suppress(re.error):
            if not re.fullmatch(pattern, value):
                raise bad_config(
                    f"SageMaker does not take {value!r} for {path}: it must match {pattern}"
                )
