"""The CreateTrainingJob request."""

import math
from typing import Any

from job_wrapper.backends.contract import Job, bad
from job_wrapper.backends.kit import entry_command
from job_wrapper.backends.sagemaker.instance import CHANNELS, LAUNCH_CHANNEL
from job_wrapper.backends.sagemaker.limits import check_request
from job_wrapper.backends.sagemaker.payload import Payload
from job_wrapper.backends.sagemaker.places import Places, job_name
from job_wrapper.record.home import path_segment

_LONGEST_RUN = 28 * 24 * 3600
_SHORTEST_PENDING = 7200  # in boto3 1.36; 1.45 takes 1800


def state_name(job: Job) -> str | None:
    """A smoke run must not leave its state for a full run to take up."""
    if not (job.test.sagemaker and job.test.sagemaker.state):
        return None
    return f"{path_segment(job.test.name)}/{'smoke' if job.test.is_smoke else 'full'}"


def build_request(job: Job, places: Places, payload: Payload, image: str) -> dict[str, Any]:
    section, storage = places.section, places.storage
    # A URI is a prefix, so without its slash `data` would take in `data2` as well.
    sources = {LAUNCH_CHANNEL: f"{storage.launch(job.run_id)}/"}
    sources |= {name: f"{storage.folder(tree.digest)}/" for name, tree in payload.folders.items()}
    sources |= {name: section.named_inputs[name].source for name in places.s3_inputs}
    sharded = {name for name, given in section.named_inputs.items() if given.sharded}
    tags = (section.tags or {}) | {"job-wrapper:run-id": job.run_id}
    request: dict[str, Any] = {
        "TrainingJobName": job_name(job.test.name, job.run_id),
        "RoleArn": places.role_arn,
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
    check_request(request)
    return request


def _channel(name: str, uri: str, is_sharded: bool) -> dict[str, Any]:
    distribution = "ShardedByS3Key" if is_sharded else "FullyReplicated"
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": distribution}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}


def _stopping_condition(job: Job, is_spot: bool) -> dict[str, int]:
    if (job.plan.workload.timeout or 0) > _LONGEST_RUN:
        raise bad("SageMaker runs a job for at most 28 days; shorten `run.timeout`")
    start = math.ceil(min(job.start_timeout, _LONGEST_RUN))
    # SageMaker's clock runs while it fetches the image and the inputs.
    run = math.ceil(min((job.time_limit or math.inf) + start, _LONGEST_RUN))
    if is_spot:
        return {"MaxRuntimeInSeconds": run, "MaxWaitTimeInSeconds": min(run + start, _LONGEST_RUN)}
    return {"MaxRuntimeInSeconds": run, "MaxPendingTimeInSeconds": max(start, _SHORTEST_PENDING)}
