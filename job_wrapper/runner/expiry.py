"""The warning that credentials will expire while a test may still be running."""

import time
from collections.abc import Iterator

from job_wrapper.backends import Backend, Job
from job_wrapper.record.parts import JobRef
from job_wrapper.units import format_duration
from uploaders.aws_credentials import known_expiry


def expiry_warnings(backend: Backend, ref: JobRef, job: Job) -> Iterator[str]:
    plan = job.plan
    limit = plan.total_timeout
    in_s3 = (plan.destinations.root or "").startswith("s3://")
    credentials = {
        ref.backend: (
            backend.credentials_expiry(ref.handle),
            "The job would then run on, and `job-wrapper attach` with new ones would collect it.",
        ),
        "the store": (
            known_expiry() if in_s3 else None,
            "The record would then wait for `job-wrapper upload` with new ones.",
        ),
    }
    for user, (expiry, consequence) in credentials.items():
        if expiry is not None and (left := expiry - time.time()) < limit:
            when = f"expire in {format_duration(int(left))}, before the test's time limit"
            yield (
                f"Warning: the credentials for {user} {when if left > 0 else 'have expired'}. "
                f"{consequence} Use a source that renews itself."
            )
