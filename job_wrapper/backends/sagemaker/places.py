"""The names of what a job has in an AWS account."""

import hashlib
import json
import re
from dataclasses import dataclass

from job_wrapper.backends.contract import bad
from job_wrapper.backends.sagemaker.aws import partition_of
from job_wrapper.suite.image import ImageBuild
from job_wrapper.suite.sagemaker import SageMaker
from uploaders import Location, parse_uri

# What a dry run shows, since finding the real one takes a request.
UNKNOWN_ACCOUNT = "0" * 12
ECR_IMAGE = re.compile(
    r"(?P<host>(?P<account>\d{12})\.dkr\.ecr(?:-fips)?\.(?P<region>[a-z0-9-]+)\.[a-z0-9.-]+)"
    r"/(?P<repository>[^:@]+)(?:[:@].+)?"
)
_LONGEST_JOB_NAME = 63


@dataclass(frozen=True)
class Storage:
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

    @property
    def output(self) -> Location:
        return self.root.child("output")

    @property
    def written_by_jobs(self) -> list[Location]:
        return [self.root.child(name) for name in ("runs", "state", "output")]


@dataclass(frozen=True)
class Places:
    section: SageMaker
    region: str
    account: str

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
            raise bad("`sagemaker.image` is missing: name an image in ECR, or a `dockerfile`")
        if not (parts := ECR_IMAGE.fullmatch(given)):
            raise bad(
                f"SageMaker pulls only from ECR, and {given} is not there; to bring an image "
                "over, make it the `base` of one that is built"
            )
        return parts

    @property
    def role_name(self) -> str:
        if self.section.role:
            return self.section.role.rpartition("/")[2]
        if not self.section.create_role:
            raise bad("set `sagemaker.role`, or `sagemaker.create_role: true` to have one made")
        # Named for all that it may reach, so no test can widen or narrow the role of another.
        anywhere = Places(self.section, self.region, UNKNOWN_ACCOUNT)
        reach = [
            self.region,
            str(anywhere.storage.root),
            sorted({place.bucket for place in self.s3_inputs.values()}),
            anywhere.image.group("host", "repository"),
            bool(self.section.subnets),
        ]
        return f"job-wrapper-{hashlib.sha256(json.dumps(reach).encode()).hexdigest()[:16]}"

    @property
    def role_arn(self) -> str:
        given = self.section.role or ""
        return given if ":" in given else self.arn("iam", f"role/{self.role_name}", region="")

    def secret_name(self, run_id: str) -> str:
        """Ask for it by name or whole ARN: its end looks like the suffix that an ARN gains."""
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
        raise bad(f"`{key}`: {error}") from None
    raise bad(f"`{key}` must be a URI such as s3://bucket/prefix")
