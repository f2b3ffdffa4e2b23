"""What is sent to Anyscale: a JobConfig, and a working directory with the kit in it."""

import json
import math
import os
import re
import shutil
from pathlib import Path
from typing import Any

from job_wrapper.backends import kit
from job_wrapper.backends.anyscale.api import job_config
from job_wrapper.backends.anyscale.compute import in_current_schema, without_nulls
from job_wrapper.backends.contract import Job, bad
from job_wrapper.backends.images import image_name
from job_wrapper.backends.kit.working_dir import is_executable, open_source
from job_wrapper.backends.ray.runtime_env import ENTRYPOINT, RuntimeEnv
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from job_wrapper.suite import Test
from job_wrapper.suite.anyscale import Anyscale
from job_wrapper.suite.cluster import Cluster
from job_wrapper.suite.compute import ComputeError, compute_file, render_compute

_CLOUD_VARIABLES = ("ANYSCALE_CLOUD_NAME", "ANYSCALE_CLOUD_ID", "RELEASE_DEFAULT_CLOUD_ID")
_PROJECT_VARIABLES = ("ANYSCALE_PROJECT", "RELEASE_DEFAULT_PROJECT")
_LONGEST_TIMEOUT = 2**31 - 1


class Submission:
    """Raises Refusal for anything that the SDK would refuse."""

    def __init__(self, job: Job) -> None:
        test = job.test
        section = test.anyscale or Anyscale.model_validate({})
        cluster = test.cluster or Cluster.model_validate({})
        self.image = section.image
        self._env = env = RuntimeEnv(job, (".gitignore",), kit.LOG_RECORD_BYTES)
        # They have been applied. The SDK would apply them to the kit and a stage's inputs too.
        env.own_files = {n: path for n, path in env.own_files.items() if path.name != ".gitignore"}

        compute = None if section.compute_config else compute_of(test)
        in_compute_file = compute.pop("cloud", None) if compute else None
        in_cluster = cluster.cloud or cluster.cloud_name or cluster.cloud_id
        cloud = section.cloud or in_compute_file or in_cluster or _first(test, _CLOUD_VARIABLES)
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", test.name)[:60]
        self.name = f"{name}-{job.run_id}".lstrip("-_")
        self._config = without_nulls(
            {
                "name": self.name,
                "entrypoint": ENTRYPOINT,
                "image_uri": section.image and image_name(section.image, test.folder),
                "ray_version": section.ray_version,
                "registry_login_secret": section.registry_login_secret,
                "compute_config": section.compute_config or compute,
                "cloud": cloud and str(cloud),
                "project": section.project
                or cluster.project_id
                or _first(test, _PROJECT_VARIABLES),
                "requirements": env.pip or None,
                "max_retries": 0,
                "timeout_s": _backstop(job),
                "tags": (section.tags or {})
                | {"job-wrapper-test": name, "job-wrapper-run": job.run_id},
            }
        )
        try:
            job_config(self._config)
        except (TypeError, ValueError) as error:
            raise bad(f"Anyscale would refuse the job: {error}") from None

    def describe(self) -> dict[str, Any]:
        env = self._env
        return {
            "JobConfig": self._config | {"env_vars": env.plain_variables | env.kit.masked_secrets},
            "working_dir": {"files": sorted(env.own_files), kit.FOLDER: env.kit.describe()},
        }

    def stage(self, folder: Path, image_uri: str | None) -> dict[str, Any]:
        """Fill the folder that the SDK is to upload, and return the JobConfig's fields."""
        try:
            for name, given in self._env.files.items():
                (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
                with open_source(given) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
                path.chmod(0o755 if is_executable(given) else 0o644)
        except OSError as error:
            raise Refusal(f"the working_dir cannot be staged: {error}", Code.SETUP) from None
        return self._config | {
            "image_uri": image_uri,
            "working_dir": str(folder),
            "env_vars": self._env.plain_variables | self._env.kit.secrets,
        }


def compute_of(test: Test) -> dict[str, Any] | None:
    """The test's compute file, in the current schema and accepted by the SDK."""
    if not (path := compute_file(test)):
        return None
    written = render_compute(test, os.environ)
    try:
        # YAML makes a date of 2025-01-31, as in a tag, and a request can hold only JSON.
        compute = in_current_schema(json.loads(json.dumps(written, default=str)))
        job_config({"entrypoint": "true", "compute_config": compute})
    except (TypeError, ValueError) as error:
        raise ComputeError(path, str(error)) from None
    return compute


def _first(test: Test, variables: tuple[str, ...]) -> str | None:
    environ = {**os.environ, **test.env_file_variables()}
    return next(filter(None, map(environ.get, variables)), None)


def _backstop(job: Job) -> int | None:
    """Anyscale's clock may start before the wrapper's, while packages are installed."""
    if job.time_limit is None:
        return None
    return min(math.ceil(job.time_limit + job.start_timeout), _LONGEST_TIMEOUT)
