"""A server that still runs the code from before an upgrade."""

from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Evidence, Run
from doctor.evidence.signs import Depth


def is_stale(run: Run) -> bool:
    differ = run.version and run.installed_version and run.version.value != run.installed_version.value
    return bool(differ or run.replaced)


def stale_server(evidence: Evidence) -> Lead | None:
    run = evidence.run
    if not is_stale(run):
        return None
    summary = "The server was started before the last upgrade, and still runs the old code."
    if run.version and run.installed_version:
        summary = (
            f"The server that runs is version {run.version.value}, and {run.installed_version.value} is installed."
        )
    sources = cite(run.version, run.installed_version, run.replaced)
    return Lead("engine.stale-server", Depth.NOISE, "certain", summary, sources, severity="warning")
