"""A server that still runs the code from before an upgrade."""

from msgspec.structs import replace

from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Evidence, Run
from doctor.evidence.signs import Depth
from feed.base.versions import version_key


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


def too_old_for_the_model(lead: Lead, evidence: Evidence) -> Lead:
    """The stale server in place of a model that it does not know, where the installed version is a later one.

    A line that names the unknown architecture says more, and its advice starts with the restart too.
    """
    run, server = evidence.run, stale_server(evidence)
    if not server or (lead.id, lead.advice, lead.severity) != ("model.unsupported", None, "error"):
        return lead
    running, installed = (version_key(each.value if each else "") for each in (run.version, run.installed_version))
    if lead.confidence == "certain" or running >= installed:
        return lead
    summary = f"{server.summary} The one that runs is too old for the model."
    return replace(lead.citing(*server.sources), id=server.id, summary=summary, advice=lead.id, rivals=(lead.id,))
