"""What a job has in an AWS account: its prefixes in S3, its role and its ECR repository."""

import base64
import contextlib
import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from job_wrapper.backends.contract import Fault, Job, bad_config
from job_wrapper.backends.image_recipe import Recipe, read_recipe
from job_wrapper.backends.images import Login
from job_wrapper.backends.sagemaker.aws import (
    Aws,
    default_region,
    explained,
    ignoring,
    partition_of,
)
from job_wrapper.backends.sagemaker.monitoring import LOG_GROUP
from job_wrapper.errors import Refusal
from job_wrapper.suite.schema.backends import ImageBuild, SageMaker
from uploaders import Location, parse_uri

# A dry run shows this account, since finding the real one takes a request.
_UNKNOWN_ACCOUNT = "0" * 12
ECR_IMAGE = re.compile(
    r"(?P<host>(?P<account>\d{12})\.dkr\.ecr(?:-fips)?\.(?P<region>[a-z0-9-]+)\.[a-z0-9.-]+)"
    r"/(?P<repository>[^:@]+)(?:[:@].+)?"
)
_LONGEST_JOB_NAME = 63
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


@dataclass(frozen=True)
class Storage:
    """The layout of our prefix in S3."""

    root: Location

    @classmethod
    def of(cls, uri: str | None, region: str, account: str) -> "Storage":
        default = f"s3://sagemaker-{region}-{account}/job-wrapper"
        return cls(s3_location(uri or default, "sagemaker.storage"))

    def file(self, digest: str) -> Location:
        return self.root.child("files", digest)

    def folder(self, digest: str) -> Location:
        return self.root.child("folders", digest)

    def launch(self, run_id: str) -> Location:
        return self.root.child("runs", run_id, "launch")

    def records(self, run_id: str) -> Location:
        return self.root.child("runs", run_id, "records")

    def state(self, name: str) -> Location:
        return self.root.child("state", name)

    def unfinished(self, name: str) -> Location:
        """One empty object here says whose retry may take up a `fresh` state."""
        return self.root.child("state", f"{name}.unfinished")

    def archive(self, job_name: str, kind: str) -> Location:
        """This is where SageMaker puts an ended job's `model` or `output`."""
        return self.output.child(job_name, "output", f"{kind}.tar.gz")

    @property
    def output(self) -> Location:
        return self.root.child("output")

    @property
    def written_by_jobs(self) -> list[Location]:
        return [self.root.child(name) for name in ("runs", "state", "output")]


@dataclass(frozen=True)
class Resources:
    """The names of a test's AWS resources, worked out without asking AWS."""

    section: SageMaker
    region: str
    account: str

    @classmethod
    def of(cls, job: Job, account: str = "") -> "Resources":
        section = job.test.sagemaker or SageMaker.model_validate({})
        of_role = section.role.split(":")[4] if section.role and ":" in section.role else ""
        region = section.region or default_region()
        return cls(section, region, account or of_role or _UNKNOWN_ACCOUNT)

    @property
    def storage(self) -> Storage:
        return Storage.of(self.section.storage, self.region, self.account)

    @property
    def s3_inputs(self) -> dict[str, Location]:
        return {
            name: s3_location(given.source, f"sagemaker.inputs.{name}")
            for name, given in self.section.named_inputs.items()
            if "://" in given.source
        }

    @property
    def image(self) -> re.Match[str]:
        """The given image, or the repository of one that is built."""
        given = self.section.image
        if isinstance(given, ImageBuild):
            given = given.repository or "job-wrapper"
            if not re.match(r"[^/]*[.:][^/]*/", given):
                domain = partition_of(self.region)["dnsSuffix"]
                given = f"{self.account}.dkr.ecr.{self.region}.{domain}/{given}"
        if not given:
            raise bad_config(
                "`sagemaker.image` is missing: name an image in ECR, or a `dockerfile`"
            )
        if not (parts := ECR_IMAGE.fullmatch(given)):
            raise bad_config(
                f"SageMaker pulls only from ECR, and {given} is not there; to bring an image "
                "over, make it the `base` of one that is built"
            )
        return parts

    def recipe(self, folder: Path) -> Recipe | None:
        """Check the image's region, and return how to build it, unless it is a given one."""
        if (region := self.image["region"]) != self.region:
            raise bad_config(f"the image is in {region}, and the job in {self.region}")
        if not isinstance(build := self.section.image, ImageBuild):
            return None
        return read_recipe(build.model_copy(update={"repository": self.image[0]}), folder)

    @property
    def role_name(self) -> str:
        if self.section.role:
            return self.section.role.rpartition("/")[2]
        if not self.section.create_role:
            raise bad_config(
                "set `sagemaker.role`, or `sagemaker.create_role: true` to have one made"
            )
        # Named for all that it may reach, so no test can widen or narrow the role of another.
        anywhere = Resources(self.section, self.region, _UNKNOWN_ACCOUNT)
        reach = [
            self.region,
            str(anywhere.storage.root),
            sorted({location.bucket for location in self.s3_inputs.values()}),
            anywhere.image.group("host", "repository"),
            bool(self.section.subnets),
        ]
        return f"job-wrapper-{hashlib.sha256(json.dumps(reach).encode()).hexdigest()[:16]}"

    @property
    def role_arn(self) -> str:
        given = self.section.role or ""
        return given if ":" in given else self.arn("iam", f"role/{self.role_name}", region="")

    def secret_name(self, run_id: str) -> str:
        """Name the run's secret. A partial ARN will not do: the name ends like an ARN's suffix."""
        return f"job-wrapper/{self.role_name.replace(',', '.')}/{run_id}"

    def arn(
        self, service: str, name: str, region: str | None = None, account: str | None = None
    ) -> str:
        region = self.region if region is None else region
        account = self.account if account is None else account
        return f"arn:{partition_of(self.region)['name']}:{service}:{region}:{account}:{name}"


def job_name(test_name: str, run_id: str) -> str:
    start = re.sub(r"[^A-Za-z0-9]+", "-", test_name)[: _LONGEST_JOB_NAME - len(run_id) - 1]
    return f"{start.strip('-')}-{run_id}".lstrip("-")


def s3_location(uri: str, key: str) -> Location:
    try:
        if uri.startswith("s3://"):
            return parse_uri(uri)
    except ValueError as error:
        raise bad_config(f"`{key}`: {error}") from None
    raise bad_config(f"`{key}` must be a URI such as s3://bucket/prefix")


def policy_for(resources: Resources) -> dict[str, Any]:
    """Write the policy of a role that we create, which reaches only what the test needs."""

    def in_s3(name: object) -> str:
        # In a policy these are wildcards and variables, and in a key they are text.
        literal = "".join(f"${{{c}}}" if c in "*?$" else c for c in str(name).removeprefix("s3://"))
        return resources.arn("s3", literal, region="", account="")

    storage, image = resources.storage, resources.image
    inputs = sorted({location.bucket for location in resources.s3_inputs.values()})
    repository = resources.arn(
        "ecr", f"repository/{image['repository']}", *image.group("region", "account")
    )
    grants = [
        (
            ["s3:ListBucket", "s3:GetBucketLocation"],
            [*map(in_s3, sorted({storage.root.bucket, *inputs}))],
        ),
        (["s3:GetObject"], [f"{in_s3(name)}/*" for name in (storage.root, *inputs)]),
        (_WRITE, [f"{in_s3(location)}/*" for location in storage.written_by_jobs]),
        (_PULL, [repository]),
        (_LOG, [resources.arn("logs", f"log-group:{LOG_GROUP}{end}") for end in ("", ":*")]),
        (
            ["secretsmanager:GetSecretValue"],
            [resources.arn("secretsmanager", f"secret:{resources.secret_name('*')}")],
        ),
        # These cannot be tied to a resource.
        (["ecr:GetAuthorizationToken", "cloudwatch:PutMetricData"], ["*"]),
        *([(_JOIN_VPC, ["*"])] if resources.section.subnets else []),
    ]
    # A bucket with SSE-KMS has S3 use a key in the caller's name. We cannot know which key, so any
    # is allowed, but only by way of S3, and thus only for the objects that are allowed above.
    use_keys = {
        "Action": ["kms:Decrypt", "kms:GenerateDataKey"],
        "Resource": ["*"],
        "Condition": {"StringLike": {"kms:ViaService": f"s3.{resources.region}.*"}},
    }
    statements = [{"Action": actions, "Resource": arns} for actions, arns in grants]
    return _document([*statements, use_keys])


def find_role(aws: Aws, resources: Resources) -> str:
    """Return the role's ARN. A name lacks the path, which the console sets to /service-role/."""
    if resources.section.role == resources.role_name:
        # Without IAM's word we suppose that it has none, and SageMaker says if that is wrong.
        with contextlib.suppress(Fault, Refusal), explained("find the role"):
            return str(aws.client("iam").get_role(RoleName=resources.role_name)["Role"]["Arn"])
    return resources.role_arn


def ensure_role(aws: Aws, resources: Resources) -> bool:
    """Create the role, and return whether it is new. Any step may be repeated, or be in a race."""
    name, is_new = resources.role_name, False
    trust = {"Action": "sts:AssumeRole", "Principal": {"Service": "sagemaker.amazonaws.com"}}
    with explained(f"create the role {name}"):
        iam = aws.client("iam")
        with ignoring("EntityAlreadyExists"):
            iam.create_role(
                RoleName=name,
                AssumeRolePolicyDocument=json.dumps(_document([trust])),
                Description="Made by job-wrapper for SageMaker training jobs",
            )
            is_new = True
        policy = json.dumps(policy_for(resources))
        iam.put_role_policy(RoleName=name, PolicyName="job-wrapper", PolicyDocument=policy)
    return is_new


def _document(grants: list[dict[str, Any]]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **g} for g in grants]}


def prepare_push(aws: Aws, recipe: Recipe) -> tuple[Recipe, list[Login]]:
    """Make ECR ready. Return the recipe with its address, and logins for that and its bases."""
    target = ECR_IMAGE.fullmatch(recipe.repository)
    assert target
    with explained(f"use the ECR repository {target['repository']}"):
        uri = _repository_uri(aws, target["account"], target["repository"])
        # One token is good for every registry of its region, AWS's own base images included.
        regions = {uri.partition("/")[0]: aws.region}
        bases = filter(None, map(ECR_IMAGE.fullmatch, recipe.bases))
        regions |= {base["host"]: base["region"] for base in bases}
        logins = [
            _login(aws if region == aws.region else Aws(region), host)
            for host, region in regions.items()
        ]
    return replace(recipe, repository=uri), logins


def _repository_uri(aws: Aws, account: str, name: str) -> str:
    ecr = aws.client("ecr")

    def look_up() -> str:
        found = ecr.describe_repositories(registryId=account, repositoryNames=[name])
        return str(found["repositories"][0]["repositoryUri"])

    with ignoring("RepositoryNotFoundException"):
        return look_up()
    with ignoring("RepositoryAlreadyExistsException"):
        ecr.create_repository(registryId=account, repositoryName=name)
    return look_up()


def _login(aws: Aws, host: str) -> Login:
    answer = aws.client("ecr").get_authorization_token()["authorizationData"][0]
    user, _, password = base64.b64decode(answer["authorizationToken"]).decode().partition(":")
    return Login(host, user, password)
