"""The job's role: the one that a test names, or one that reaches only what the test needs."""

import contextlib
import json
from typing import Any

from job_wrapper.backends.contract import Fault
from job_wrapper.backends.sagemaker.aws import Aws, explained, unless
from job_wrapper.backends.sagemaker.logs import LOG_GROUP
from job_wrapper.backends.sagemaker.places import Places
from job_wrapper.errors import Refusal

_PULL = ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
_WRITE = ["s3:PutObject", "s3:PutObjectAcl", "s3:DeleteObject", "s3:AbortMultipartUpload"]
_LOG = [
    f"logs:{a}" for a in ("CreateLogGroup", "CreateLogStream", "DescribeLogStreams", "PutLogEvents")
]
_JOIN_VPC = [
    *(
        f"ec2:{verb}NetworkInterface{end}"
        for verb in ("Create", "Delete")
        for end in ("", "Permission")
    ),
    *(f"ec2:Describe{kind}" for kind in ("NetworkInterfaces", "Vpcs", "DhcpOptions", "Subnets")),
    "ec2:DescribeSecurityGroups",
]


def policy_for(places: Places) -> dict[str, Any]:
    def in_s3(name: object) -> str:
        # In a policy these are wildcards and variables, and in a key they are text.
        literal = "".join(f"${{{c}}}" if c in "*?$" else c for c in str(name).removeprefix("s3://"))
        return places.arn("s3", literal, region="", account="")

    storage, image = places.storage, places.image
    inputs = sorted({place.bucket for place in places.s3_inputs.values()})
    repository = places.arn(
        "ecr", f"repository/{image['repository']}", *image.group("region", "account")
    )
    grants = [
        (
            ["s3:ListBucket", "s3:GetBucketLocation"],
            [*map(in_s3, sorted({storage.root.bucket, *inputs}))],
        ),
        (["s3:GetObject"], [f"{in_s3(name)}/*" for name in (storage.root, *inputs)]),
        (_WRITE, [f"{in_s3(place)}/*" for place in storage.written_by_jobs]),
        (_PULL, [repository]),
        (_LOG, [places.arn("logs", f"log-group:{LOG_GROUP}{end}") for end in ("", ":*")]),
        (
            ["secretsmanager:GetSecretValue"],
            [places.arn("secretsmanager", f"secret:{places.secret_name('*')}")],
        ),
        # These cannot be tied to a resource.
        (["ecr:GetAuthorizationToken", "cloudwatch:PutMetricData"], ["*"]),
        *([(_JOIN_VPC, ["*"])] if places.section.subnets else []),
    ]
    return _document([{"Action": actions, "Resource": resources} for actions, resources in grants])


def find_role(aws: Aws, places: Places) -> str:
    """The ARN. A name leaves out the path, and the console puts roles under /service-role/."""
    if places.section.role == places.role_name:
        # Without IAM's word we suppose that it has none, and SageMaker says if that is wrong.
        with contextlib.suppress(Fault, Refusal), explained("find the role"):
            return str(aws.client("iam").get_role(RoleName=places.role_name)["Role"]["Arn"])
    return places.role_arn


def ensure_role(aws: Aws, places: Places) -> bool:
    """Return whether it is new. Any step may be repeated, or race with another process's."""
    name, is_new = places.role_name, False
    trust = {"Action": "sts:AssumeRole", "Principal": {"Service": "sagemaker.amazonaws.com"}}
    with explained(f"create the role {name}"):
        iam = aws.client("iam")
        with unless("EntityAlreadyExists"):
            iam.create_role(
                RoleName=name,
                AssumeRolePolicyDocument=json.dumps(_document([trust])),
                Description="Made by job-wrapper for SageMaker training jobs",
            )
            is_new = True
        policy = json.dumps(policy_for(places))
        iam.put_role_policy(RoleName=name, PolicyName="job-wrapper", PolicyDocument=policy)
    return is_new


def _document(grants: list[dict[str, Any]]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **g} for g in grants]}
