"""The names of the files in a run's folder. Only `record` and `store` may import them."""

SUMMARY = "output.json"
RUNNING = "running.json"  # the summary so far, until the record is complete
RESULTS = "results.json"
CASES = "cases.json"
MEASURED = "measurements.json"  # the run's metrics
METRICS = "metrics.json"
CONTEXT = "context.json"
SNAPSHOT = "snapshot.json"
VERDICT = "verdict.json"
STAGES = "stages.json"
PAIRED = "paired.json"
LEFT_OUT = "left-out.json"  # the files of the artifact that the record lacks, each with the reason
LOG = "log.txt"
ARTIFACTS = "artifacts"
STAGE_OUTPUTS = f"{ARTIFACTS}/stage-outputs"
OUTPUT_LIST = f"{STAGE_OUTPUTS}.json"
RESULTS_FILES = f"{ARTIFACTS}/results-files"  # the files that --results named
# This is an ./output.json that the run wrote beside its results.
OUTPUT_FILE_COPY = f"{ARTIFACTS}/working-dir/{SUMMARY}"

# These are in a store only: a remote job's handle, and the mark that `cancel URI` leaves.
STORED_JOB = "job.json"
STORED_CANCEL = "cancel-requested"

# These are for this machine only.
DELIVERY = "delivery.json"
PREPARE_RESULTS = "prepare-results.json"
HELD_BACK = ".held-back"
JOURNAL = ".collector.json"
SECRETS_CHECK = ".secrets-check"
PROVENANCE = ".provenance.json"
CANCEL_PIPE = ".cancel"
CANCEL_MARK = ".cancelled"
REMOTE_JOB = ".job.json"

# History needs only the first of these groups.
RECORD = (CONTEXT, VERDICT, MEASURED, RESULTS, CASES, STAGES, PAIRED)
TELEMETRY = (METRICS, SNAPSHOT)
# A store gets these besides the summary and the artifacts, the most valuable first.
DOCUMENTS = (VERDICT, PAIRED, STAGES, MEASURED, RESULTS, CASES, LEFT_OUT, CONTEXT, *TELEMETRY, LOG)


def checkpoint_name(name: str) -> str:
    """What a store calls a copy of that file from while the run was under way."""
    return name if name == RUNNING else f"running.{name}"


def is_artifact(name: str) -> bool:
    """Whether the name is below the artifacts folder, and does not lead out of it."""
    first, *rest = name.split("/")
    return first == ARTIFACTS and bool(rest) and not {"", ".", ".."} & set(rest)


def is_users_artifact(name: str) -> bool:
    """Whether the user asked for this artifact. We keep some files of our own among them."""
    return "/" in name and name != OUTPUT_FILE_COPY and not name.startswith(f"{RESULTS_FILES}/")


def belongs_in_record(name: str) -> bool:
    return name in DOCUMENTS or is_artifact(name)
