"""job-wrapper services"""

from job_wrapper.backends import Fault
from job_wrapper.cli.arguments import Parser
from job_wrapper.errors import Refusal
from job_wrapper.record.home import home
from job_wrapper.reporting.display import plain, print_json, print_table, warn
from job_wrapper.runner.stages.services import (
    RegisteredService,
    ServiceState,
    refresh,
    registered_services,
)

_COLOURS = {
    ServiceState.STARTING: "yellow",
    ServiceState.DEPLOYED: "green",
    ServiceState.INACTIVE: "red",
}


def main(arguments: list[str]) -> int:
    parser = Parser("services", "services", "services --json | jq -r .url")
    parser.add_json_flag()
    options = parser.parse_args(arguments)

    found = list(registered_services(warn))
    for entry in found:
        try:
            refresh(entry)
        except (Fault, Refusal) as error:
            warn(f"{entry.test}/{entry.stage} is shown as it was last seen: {error}")
    if options.json:
        print_json(*(entry.as_json() for entry in found))
    elif found:
        print_table(map(_row, found), "RUN", "SERVICE", "STATE", "WHERE", "KEPT UNTIL", "WHY")
    else:
        print(f"No services in {home()}.")
    return 0


def _row(entry: RegisteredService) -> tuple[object, ...]:
    is_gone = entry.state is ServiceState.TORN_DOWN
    advice = "It was left behind; run `job-wrapper teardown`." if entry.is_left_behind else ""
    return (
        entry.run_id,
        f"{entry.test}/{entry.stage}",
        plain(entry.state.value.replace("_", " "), _COLOURS.get(entry.state, "")),
        entry.backend if is_gone else entry.url or entry.backend,
        "" if is_gone else entry.kept_until,
        " ".join(f"{entry.reason} {advice}".split()),
    )
