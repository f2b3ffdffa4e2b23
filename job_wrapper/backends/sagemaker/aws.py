"""boto3's clients, and what their errors mean for a run."""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config
from botocore.loaders import create_loader
from urllib3.exceptions import HTTPError

from job_wrapper.backends.contract import CredentialsRefused, Fault
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from uploaders.aws_credentials import REFUSED_KEY_CODES, renewing_session

PARALLEL_REQUESTS = 16

_SET_CREDENTIALS = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role"
)
_TRANSIENT = ("Throttl", "TooManyRequests", "RequestTimeout", "SlowDown", "ConcurrentModification")
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    Boto3Error,
    HTTPError,
)
# A cancel has a few seconds in all, and the runner asks again after any fault.
_CONFIG = Config(
    connect_timeout=3,
    read_timeout=20,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=4 * PARALLEL_REQUESTS,
)


def default_region() -> str:
    with explained("find the region"):
        region = os.environ.get("AWS_REGION") or boto3.Session().region_name
    if not region:
        raise Refusal(
            "no AWS region: set `sagemaker.region`, AWS_REGION or AWS_DEFAULT_REGION", Code.SETUP
        )
    return region


@functools.cache
def partition_of(region: str) -> dict[str, Any]:
    """The partition's `name` and `dnsSuffix`. Like botocore, we fall back on the first one."""
    known = create_loader().load_data("partitions")["partitions"]
    found = next((each for each in known if re.match(each["regionRegex"], region)), known[0])
    return dict(found["outputs"])


class Aws:
    def __init__(self, region: str) -> None:
        self.region = region
        self._session: Any = None
        self._account = ""
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()  # a session may not make two clients at once

    def client(self, service: str) -> Any:
        with self._lock:
            if service not in self._clients:
                self._session = self._session or renewing_session(self.region)
                if self._session.get_credentials() is None:
                    raise Refusal(f"no AWS credentials: {_SET_CREDENTIALS}", Code.SETUP)
                self._clients[service] = self._session.client(service, config=_CONFIG)
            return self._clients[service]

    def account(self) -> str:
        with explained("find the account"):
            self._account = self._account or self.client("sts").get_caller_identity()["Account"]
        return self._account


def code_of(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


@contextlib.contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    """Pass over an answer with one of these codes."""
    try:
        yield
    except exceptions.ClientError as error:
        if code_of(error) not in codes:
            raise


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """An SDK's error becomes a Fault if it may pass, and otherwise a Refusal."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _explain_answer(error, action) from None
    except _NETWORK_ERRORS as error:
        raise Fault(f"cannot {action}: {error}") from None
    except (exceptions.SSOError, exceptions.TokenRetrievalError) as error:
        raise CredentialsRefused(f"cannot {action}: {error}") from None
    except (exceptions.BotoCoreError, OSError, ValueError) as error:
        raise Refusal(f"cannot {action}: {error}", Code.SETUP) from None


def _explain_answer(error: exceptions.ClientError, action: str) -> Fault | Refusal:
    code = code_of(error)
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    message = f"cannot {action}: {code}: {error.response.get('Error', {}).get('Message', '')}"
    if code in REFUSED_KEY_CODES:
        is_over = code.startswith("ExpiredToken") and bool(os.environ.get("AWS_ACCESS_KEY_ID"))
        advice = "keys in the environment cannot be renewed" if is_over else _SET_CREDENTIALS
        return CredentialsRefused(f"{message.rstrip('.')}; {advice}", can_be_renewed=not is_over)
    if code == "ResourceLimitExceeded":
        return Fault(message, Code.RESOURCES)
    if status >= 500 or status == 429 or code.startswith(_TRANSIENT):
        return Fault(message)
    return Refusal(message, Code.CONFIGURATION if code == "ValidationException" else Code.SETUP)
