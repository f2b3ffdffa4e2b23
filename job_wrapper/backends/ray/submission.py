"""What is sent to Ray: one package with the working directory and the kit, and one request."""

import hashlib
import math
from typing import Any

from job_wrapper.backends import kit
from job_wrapper.backends.contract import Job, bad
from job_wrapper.backends.kit.marks import MOST_RECORD_BYTES
from job_wrapper.backends.ray.runtime_env import ENTRYPOINT, RuntimeEnv
from job_wrapper.units import format_size

_MOST_PACKAGE_BYTES = 100 << 20


class Submission:
    def __init__(self, job: Job) -> None:
        self._job, self.id = job, f"job-wrapper-{job.run_id}"
        self._env = env = RuntimeEnv(job, (".gitignore", ".rayignore"), MOST_RECORD_BYTES)
        try:
            # The plan makes each run's package unique, so no run sees the files that another wrote.
            self.package = kit.make_zip(env.files, _MOST_PACKAGE_BYTES)
        except OverflowError:
            largest = max(env.own_files, key=lambda name: env.own_files[name].stat().st_size)
            raise bad(
                f"zipped, the working_dir is more than the {format_size(_MOST_PACKAGE_BYTES)} that "
                f"Ray takes; list large files, such as {largest}, in its .rayignore or .gitignore"
            ) from None
        self.package_name = f"_ray_pkg_{hashlib.sha256(self.package).hexdigest()[:32]}.zip"

    def request(self) -> dict[str, Any]:
        return self._request(self._env.kit.secrets)

    def describe(self) -> dict[str, Any]:
        package = {"bytes": len(self.package), "working_dir": sorted(self._env.own_files)}
        return {
            f"PUT /api/packages/gcs/{self.package_name}": package
            | {kit.FOLDER: self._env.kit.describe()},
            "POST /api/jobs/": self._request(self._env.kit.masked_secrets),
        }

    def _request(self, secrets: dict[str, str]) -> dict[str, Any]:
        job = self._job
        runtime_env: dict[str, Any] = {
            "working_dir": f"gcs://{self.package_name}",
            "env_vars": self._env.plain_variables | secrets,
            # Ray ends a `pip install` that takes longer, whether or not we are still there.
            "config": {"setup_timeout_seconds": math.ceil(min(job.start_timeout, 1e9)) + 60},
        }
        if self._env.pip:
            runtime_env["pip"] = {"packages": self._env.pip, "pip_check": False}
        return {
            "submission_id": self.id,
            "entrypoint": ENTRYPOINT,
            "runtime_env": runtime_env,
            "metadata": {"test": job.test.name, "run_id": job.run_id},
        }
