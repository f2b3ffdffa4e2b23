"""One run, from its plan to its summary line. The steps stand in the order in which they happen."""

import contextlib
import math
import os
import shutil
import time
import warnings
from dataclasses import replace
from pathlib import Path

from job_wrapper.errors import INTERNAL, UNDELIVERED, Refusal
from job_wrapper.masking.masker import Masker
from job_wrapper.record.context import Purpose
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.home import fallback_warning, find_writable_home, folder_of, new_run_id
from job_wrapper.record.machine_metrics import Metrics
from job_wrapper.record.summary import TIMEOUT_CODE, Outcome, Summary, fit_name, timestamp
from job_wrapper.store.delivery import Delivery, describe_failures
from job_wrapper.store.measuring import WORKLOAD_STARTS, measure, measure_leftovers
from job_wrapper.store.recorder import Recorder
from job_wrapper.store.recovery import close_open_parts
from job_wrapper.units import format_duration, format_size
from job_wrapper.wrapper.checkpoints import Checkpoints
from job_wrapper.wrapper.collector import Collector
from job_wrapper.wrapper.context import describe_context
from job_wrapper.wrapper.output.capture import Output
from job_wrapper.wrapper.output.cases import CaseBook
from job_wrapper.wrapper.output.messages import make_logger
from job_wrapper.wrapper.plan import Plan
from job_wrapper.wrapper.process import endings
from job_wrapper.wrapper.process.cancel_budget import Leave
from job_wrapper.wrapper.process.cancel_requests import cancel_on_news, listen_for_cancel
from job_wrapper.wrapper.process.endings import Ending
from job_wrapper.wrapper.process.reaper import Reaper, Totals
from job_wrapper.wrapper.process.signals import Signals
from job_wrapper.wrapper.process.streams import NO_PAGER, open_streams
from job_wrapper.wrapper.process.supervisor import Supervisor
from job_wrapper.wrapper.telemetry.ray_cluster import failed_check, find_prometheus
from job_wrapper.wrapper.telemetry.sampler import with_totals
from job_wrapper.wrapper.user_files import UserFiles
from uploaders import Courier, Task

_CLOSE_CALL = 0.85
_COPY_SECONDS = 10


def run(plan: Plan, signals: Signals, lifeline: int | None = None) -> int:
    """Run the plan and return the exit code. It takes over the process: call it once, then exit.

    The run is cancelled when the descriptor `lifeline` ends.
    """
    commands = [step.command for step in plan.steps]
    masker = Masker.for_run(plan.name, commands, plan.secret_variables, plan.origin.test)
    plan = replace(plan, name=fit_name(masker.mask_name(plan.name)))
    run_id = plan.run_id or new_run_id()
    if not (bash := shutil.which("bash") or shutil.which("bash", path=os.defpath)):
        raise Refusal("bash is not on PATH, and commands are run with it")
    if plan.require_upload:
        _require_writable_store(plan, run_id, signals)
    job = _WrapperRun(plan, run_id, bash, masker, signals)
    if lifeline is not None:
        cancel_on_news(lifeline, unless=lambda _data: signals.cancelled_by)
    try:
        return job.run()
    except Exception as error:
        return job.give_up(error)


def _require_writable_store(plan: Plan, run_id: str, signals: Signals) -> None:
    delivery = Delivery(folder_of(run_id), plan.name, plan.destinations)
    deadline = signals.deadline(math.inf, leaving=Leave.AFTER_PROBING)
    try:
        delivery.require_writable(plan.upload_timeout, deadline)
    except Refusal:
        if not signals.cancelled_by:
            raise


def _expiry_warning(plan: Plan, delivery: Delivery) -> str | None:
    """What to say if the credentials for the uploads may end before the run does."""
    if "AWS_CREDENTIAL_EXPIRATION" not in os.environ:
        return None  # Most runs end here, and do not pay for the import.
    from uploaders.aws_credentials import known_expiry

    if "s3" not in dict(delivery.stores()) or (expiry := known_expiry()) is None:
        return None
    limit = plan.total_timeout
    if (left := expiry - time.time()) > limit:
        return None
    when = f"expire in {format_duration(int(left))}, before the run's time limit"
    return (
        f"The AWS credentials in the environment {when if left > 0 else 'have expired'}. "
        "Later uploads will have to wait for `job-wrapper upload` with new ones. "
        "A web identity token or a credential_process can be renewed while a run lasts."
    )


def _create_folder(run_id: str) -> RunFolder:
    """Make and claim the run's folder, in the first state folder that can be written."""

    def create(state: Path) -> None:
        folder = folder_of(run_id, state)
        folder.create()
        folder.claim()

    find_writable_home(create)
    return folder_of(run_id)


def _workload_env(folder: RunFolder) -> dict[str, str]:
    env = dict(os.environ)
    # With this set, Ray would refuse the runtime environment that the workload asks for,
    # unless it has been told to merge the two.
    if env.get("RAY_OVERRIDE_JOB_RUNTIME_ENV") != "1":
        env.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    env["TEST_OUTPUT_JSON"] = env.get("TEST_OUTPUT_JSON") or str(folder.results_path)
    env["METRICS_OUTPUT_JSON"] = env.get("METRICS_OUTPUT_JSON") or str(folder.metrics_path)
    # On a pipe Python would hold its output back, and lose it when it is killed.
    env.setdefault("PYTHONUNBUFFERED", "1")
    return env


class _WrapperRun:
    """One run, as the wrapper's process sees it."""

    def __init__(
        self, plan: Plan, run_id: str, bash: str, masker: Masker, signals: Signals
    ) -> None:
        self.plan, self.signals = plan, signals
        self.began, self.began_unix = time.monotonic(), time.time()
        self.folder = _create_folder(run_id)
        self.summary = Summary(run_id, plan.name, timestamp(self.began_unix))
        self.delivery = Delivery(self.folder, plan.name, plan.destinations)
        self.recorder = Recorder(self.folder, self.summary, self.delivery, masker)
        self.recorder.save_summary()

        self.env = _workload_env(self.folder)
        self.collector = Collector(plan, self.recorder, self.env)
        reading, writing = open_streams(plan.tty)
        self.has_terminal = os.isatty(writing.stdout)
        env = self.env | NO_PAGER if self.has_terminal else self.env
        self.reaper = Reaper(bash, plan, env, reading, writing, self.recover_killed)

        self.cases = CaseBook(plan.case_start_patterns, plan.case_result_patterns, masker)
        self.output = Output(self.reaper.streams, self.folder, plan, masker, self.cases)
        self.log = make_logger(self.output.say, plan.log_format, masker, run_id)
        self.recorder.announce = self.log.warning
        self.user_files = UserFiles(
            self.log.warning, lambda: signals.deadline(_COPY_SECONDS, leaving=Leave.AFTER_COPIES)
        )
        self.supervisor = Supervisor(plan, self.reaper, signals, self.output, masker)
        self.courier = Courier() if plan.destinations else None

    def run(self) -> int:
        self.begin()
        sampler = self.supervisor.sampler
        checkpoints = Checkpoints(
            self.recorder, self.cases, sampler, self.collector.results, self.courier, self.log
        )
        ending, subject = self.run_commands()
        ended_at = time.monotonic()
        checkpoints.stop()
        from_prometheus = self.conclude(ending, subject, checkpoints)
        self.collect(from_prometheus, ended_at)
        self.deliver()
        self.sign_off()
        is_lacking = self.delivery.pending() or self.summary.undelivered
        if self.plan.require_upload and is_lacking and not self.was_cancelled:
            return UNDELIVERED
        return endings.exit_code(self.summary, self.plan.timeout_is_a_pass)

    def begin(self) -> None:
        self.log.info("### Starting ###")
        self.log.info(f"Run {self.summary.run_id} is recorded in {self.folder.path}")
        if elsewhere := fallback_warning():
            self.recorder.warn(elsewhere)
        # For a suite's test, the runner has said so.
        if not self.plan.run_id and (expiring := _expiry_warning(self.plan, self.delivery)):
            self.recorder.warn(expiring)
        if self.plan.tty and not self.has_terminal:
            self.recorder.warn("No terminal could be opened, so the workload writes to a pipe.")
        self.folder.reserve_space()
        listen_for_cancel(self.folder, self.signals)
        self.context = describe_context(self.plan, self.env)
        self.recorder.save_context(self.context)

    def run_commands(self) -> tuple[Ending, str]:
        """How the last command to run ended, and what to call that command."""
        if self.plan.prepare:
            self.log.info("### Starting prepare commands ###")
        for index in range(len(self.plan.prepare)):
            if by := self.signals.cancelled_by:
                return endings.cancelled(by), "The run"
            ending, self.summary.last_prepare_time_taken = self.run_command(index)
            self.summary.prepare_return_codes.append(ending.code or 0)
            if ending.outcome is not Outcome.SUCCESS:
                return endings.of_prepare_command(ending), f"Prepare command {index + 1}"
            self.recorder.save_summary()
        if by := self.signals.cancelled_by:
            return endings.cancelled(by), "The run"

        self.collector.before_workload()
        self.output.forget_printed()
        self.log.info(WORKLOAD_STARTS)
        with self.reporting_progress():
            ending, seconds = self.run_command(len(self.plan.prepare))
        self.summary.workload_time_taken = seconds
        if ending.code == TIMEOUT_CODE:
            forgiven = ending.deadline_hit and self.plan.timeout_is_a_pass
            (self.log.info if forgiven else self.log.error)(f"Timed out. Time taken: {seconds}")
        else:
            self.log.info(f"Finished with return code {ending.code}. Time taken: {seconds}")
        return ending, "The workload"

    def reporting_progress(self) -> contextlib.AbstractContextManager[object]:
        """Only a suite's test has a runner to tell. A soak is meant to go on until its limit."""
        origin = self.plan.origin
        if not (origin.test and origin.purpose is Purpose.TEST) or self.plan.timeout_is_a_pass:
            return contextlib.nullcontext()
        from job_wrapper.wrapper.progress import ProgressReports  # `run` does not pay for it.

        return ProgressReports(self.summary.run_id, self.context, self.cases, self.output)

    def run_command(self, index: int) -> tuple[Ending, float]:
        command = self.plan.steps[index].command
        self.log.info(f"Running command {command}")
        # Our lines come before the output of the command.
        self.output.read_on(self.signals.deadline(0.5, leaving=Leave.AFTER_ANNOUNCING))
        self.output.expect(command)
        ending, seconds = self.supervisor.run(index)
        if not ending.by_itself:
            self.supervisor.ask_tree_to_stop()
        elif self.reaper.tree_is_gone():
            self.output.release_held_back()
        self.log.info(f"Subprocess return code: {ending.code}", bare=True)
        return ending, seconds

    def conclude(self, ending: Ending, subject: str, checkpoints: Checkpoints) -> Metrics:
        """Put the outcome on disk and end the tree. Return what Prometheus knows of the run."""
        self.output.stop_pushing_back()
        from_prometheus = None
        if ending.by_itself:
            # Before the sweep: a prepare command may have started Prometheus, or Ray itself.
            from_prometheus = self.ask_prometheus()
        self.record_outcome(ending, subject, from_prometheus or {})
        if ending.by_itself and not self.reaper.tree_is_gone():
            self.summary.leaked_processes = self.reaper.tree.count_living()
        # A process over the memory limit would use a grace period to take more.
        over_limit = ending.outcome is Outcome.OUT_OF_MEMORY and not ending.by_itself
        survivors = self.supervisor.stop_tree(
            with_grace=not over_limit, before_long_grace=checkpoints.send_outcome
        )
        if survivors:
            self.recorder.warn(f"{survivors} process(es) could not be killed and are still there.")
        elif leaked := self.summary.leaked_processes:
            self.log.warning(f"Stopped {leaked} process(es) that the commands left running.")
        self.supervisor.sampler.stop()
        return self.ask_prometheus() if from_prometheus is None else from_prometheus

    def record_outcome(self, ending: Ending, subject: str, from_prometheus: Metrics) -> None:
        summary, plan = self.summary, self.plan
        self.output.read_on(self.signals.deadline(0.5, leaving=Leave.AFTER_LAST_CASE))
        reason, explanation = f"{subject} {ending.what}.", self.explain(ending)
        if ending.outcome is Outcome.SUCCESS:
            deadline = self.signals.deadline(60, leaving=Leave.AFTER_CHECKS)
            if failure := self.collector.outputs.missing() or failed_check(
                self.env, from_prometheus, deadline
            ):
                ending = replace(ending, outcome=Outcome.FAILED, code=1)
                reason = f"The workload exited 0, but {failure}"
        elif case := self.cases.current:
            reason = f"{subject} {ending.what}, in case {case}."
        reason = " ".join([reason, *explanation])
        summary.return_code, summary.signal = ending.code, ending.signal
        summary.deadline_hit = ending.deadline_hit
        summary.outcome, summary.reason = ending.outcome, self.recorder.masker.mask_text(reason)

        limit, seconds = plan.workload.timeout, summary.workload_time_taken
        passed = ending.outcome is Outcome.SUCCESS and not plan.timeout_is_a_pass
        if passed and limit and seconds and seconds > _CLOSE_CALL * limit:
            share, whole = seconds / limit, format_duration(limit)
            self.recorder.warn(f"The workload used {share:.0%} of its time limit of {whole}.")
        if (kills := self.supervisor.oom_kills) and ending.outcome is not Outcome.OUT_OF_MEMORY:
            self.recorder.warn(f"The kernel killed {kills} process(es) of our cgroup for memory.")
        summary.finished_at = timestamp(time.time())
        self.count_total_time()
        self.recorder.save_summary()
        if self.was_cancelled:
            self.user_files.publish_early(plan, summary, self.collector.results.path)

    def explain(self, ending: Ending) -> list[str]:
        """The sentences of the reason that follow how the command ended."""
        sentences = []
        code = self.summary.prepare_return_codes[-1] if ending.code is None else ending.code
        if ending.by_itself and code:
            sentences.append(self.output.trace.blame(code))
            if ending.signal == "SIGPIPE":
                sentences.append(endings.CLOSED_PIPE)
        was_stopped = not ending.by_itself and self.summary.workload_time_taken is not None
        if was_stopped and not (self.output.has_heard_stdout or self.has_terminal):
            sentences.append(endings.BUFFERING)
        return list(filter(None, sentences))

    def ask_prometheus(self) -> Metrics:
        if not (host := find_prometheus(os.environ)):
            return {}
        # Few runs have a Prometheus, and loading an HTTP client would slow the start of all.
        from job_wrapper.wrapper.telemetry.prometheus import query_metrics

        now = time.time()
        patience = min(10 + (now - self.began_unix) / 200, 120)
        deadline = self.signals.deadline(
            1 if self.signals.cancelled_by else patience, leaving=Leave.AFTER_PROMETHEUS
        )
        metrics, problems = query_metrics(host, self.began_unix, now, deadline, os.environ)
        for problem in problems:
            self.recorder.warn(problem)
        return metrics

    def collect(self, from_prometheus: Metrics, ended_at: float) -> None:
        """With the tree gone, nothing can change: complete the run's folder."""
        summary, recorder, sampler = self.summary, self.recorder, self.supervisor.sampler
        summary.finished_at = timestamp(time.time())
        went_wrong = summary.outcome not in (Outcome.SUCCESS, Outcome.CANCELLED)
        (self.log.error if went_wrong else self.log.info)(summary.reason)
        self.output.finish(self.signals.deadline(10, leaving=Leave.AFTER_LOG))
        self.folder.release_space()
        if refused := self.output.log.refused:
            recorder.warn(f"The disk refused {format_size(refused)} of the log.")
        if self.output.log.was_capped:
            recorder.warn("The log passed its cap, so only its head and tail are saved.")

        recorder.save_cases(cases := self.cases.cases(ended_at, bool(summary.deadline_hit)))
        for warning in self.cases.close():
            recorder.warn(warning)
        # In a cancel, large copies must not take the time that the small files need.
        copying = self.signals.deadline(
            1 if self.signals.cancelled_by else math.inf, leaving=Leave.AFTER_COPIES
        )
        if self.supervisor.snapshot:
            recorder.save_snapshot(self.supervisor.snapshot)
        metrics = recorder.save_metrics(sampler.samples.as_metrics(from_prometheus))
        self.user_files.write(os.environ.get("METRICS_OUTPUT_JSON"), metrics)
        summary.resources = sampler.resources(self.reaper.totals if self.reaper.is_alive else None)
        self.collector.collect(copying)
        printed = [] if summary.workload_time_taken is None else self.output.printed
        gaps = self.collector.gaps
        measure(recorder, printed, cases, gaps, in_a_hurry=bool(self.signals.cancelled_by))
        self.count_total_time()
        recorder.complete()

    def deliver(self) -> None:
        if not self.courier:
            return
        causes: set[str] = set()

        def on_retry(task: Task, cause: str) -> None:
            if len(causes) < 3 and (cause := cause.replace(str(task.uri), "it")) not in causes:
                causes.add(cause)
                self.log.warning(f"Trying {task.uri} again: {cause}")

        limit = self.plan.upload_timeout
        end = time.monotonic() + limit

        def deadline(spare: float) -> float:
            leaving = Leave.AFTER_FILE_UPLOADS if spare else Leave.AFTER_SUMMARY_UPLOAD
            return min(end - spare, self.signals.clock.must_exit_by - leaving)

        with self.courier as courier:
            errors = self.recorder.deliver(
                courier, limit, deadline, on_retry, self.count_total_time
            )
        for failure in describe_failures(errors):
            self.log.error(failure)
        if errors:
            self.log.error(f"Send the rest with: job-wrapper upload {self.summary.run_id}")
        elif self.delivery.run_uri:
            self.log.info(f"Uploaded to {self.delivery.run_uri}")

    def sign_off(self) -> None:
        self.reaper.dismiss()
        self.user_files.publish(self.plan, self.summary)
        # After a limit was hit, a slow reader must not stretch the run much further.
        patience = 2 if self.summary.deadline_hit or self.supervisor.snapshot else 300
        self.output.drain(self.signals.deadline(patience, leaving=Leave.AFTER_CONSOLE))
        self.log.info("### Finished ###")
        # With PYTHONWARNINGS set, Python would tell of our open pipes after the summary.
        warnings.simplefilter("ignore")
        self.output.say_last(
            self.summary.to_line().encode(),
            self.signals.deadline(5, leaving=Leave.AFTER_SUMMARY_LINE),
        )

    def give_up(self, error: Exception) -> int:
        """After a fault of our own, the reaper ends the run as it does when we are killed."""
        import traceback

        if self.summary.outcome is None:
            self.summary.outcome = Outcome.LOST
            self.summary.reason = "job-wrapper failed, so the run has no result."
        self.log.error(traceback.format_exc())
        self.recorder.warn(f"job-wrapper failed: {error!r}")
        self.recorder.save_summary()
        self.output.finish(self.signals.deadline(1, leaving=Leave.AFTER_GIVING_UP))
        self.output.drain(self.signals.deadline(1, leaving=Leave.AFTER_GIVING_UP))
        self.reaper.hand_over()
        return INTERNAL

    def recover_killed(self, totals: Totals, workload_seconds: float | None) -> None:
        """Complete the record in the reaper, whose copy of this job dates from the run's start."""
        recorder = self.recorder
        with contextlib.suppress(OSError, ValueError):
            recorder = Recorder.reopen(self.folder, recorder.masker)
        summary = recorder.summary
        # The reaper has seconds to live, and the summary line must still be printed.
        if self.folder.is_under_way or not self.folder.is_finished:
            if summary.outcome is None:
                summary.outcome, summary.return_code = Outcome.CANCELLED, endings.KILLED_CODE
                summary.signal, summary.workload_time_taken = "SIGKILL", workload_seconds
                summary.reason = "The wrapper was killed, and the workload with it."
            summary.finished_at = timestamp(time.time())
            summary.total_time_taken = time.monotonic() - self.began
            summary.resources = with_totals(summary.resources, totals)
            close_open_parts(recorder)
            soon = time.monotonic() + 1
            self.collector.recover(recorder, lambda: soon)
            measure_leftovers(recorder, in_a_hurry=True)
            recorder.complete()
        soon = time.monotonic() + 1
        UserFiles(lambda _problem: None, lambda: lambda: soon).publish(self.plan, summary)
        os.write(2, f"\n{summary.to_line()}\n".encode())

    @property
    def was_cancelled(self) -> bool:
        return self.summary.outcome is Outcome.CANCELLED

    def count_total_time(self) -> None:
        self.summary.total_time_taken = time.monotonic() - self.began
