"""Render a run as one HTML page, with no script and no network request."""

from importlib.resources import files

import jinja2
from markupsafe import Markup

from torchward.findings import printable, root_cause
from torchward.findings.text import place_of
from torchward.render.report import plots, run_summary
from torchward.render.report.continuation import continuation
from torchward.render.report.job import Job
from torchward.render.report.times import clock, local_time
from torchward.render.report.work import facts, work_of

_MAX_EVENTS = 200


def run_as_html(run: Job) -> str:
    earlier = run_summary.earlier_failures(run)
    findings = [*run.findings, *(finding for _, finding in earlier)]
    resources = run_summary.resources(run)
    lead = run_summary.exhausted_resource(run, findings, resources)
    tone, outcome = run_summary.outcome(run)
    work = work_of(run)
    quoted = {evidence.text.strip() for finding in findings for evidence in finding.evidence} - {""}
    return _template().render(
        run=run,
        tone=tone,
        outcome=outcome,
        root=None if run.has_finished else root_cause(run.findings),
        earlier=earlier,
        explanation=run_summary.explanation(run),
        exception=run_summary.exception_lines(run),
        command=run_summary.command_line(run),
        started=local_time(run.started),
        place=run_summary.place(run),
        nodes=run_summary.nodes(run),
        work=facts(run, work),
        way=continuation(run, work),
        log_title=run_summary.log_title(run),
        attempts=max((entry["attempt"] for entry in run.of_kind("attempt-started")), default=0),
        saves=run_summary.saves(run),
        lead_plot=plots.plot(run, lead) if lead else None,
        plots=[plots.plot(run, resource) for resource in resources if resource is not lead],
        ticks=plots.time_ticks(run),
        marks=plots.marks(run),
        timeline=list(run_summary.timeline(run))[-_MAX_EVENTS:],
        log=[(line, any(text in line for text in quoted)) for line in run.log],
        stacks=[(entry["time"] - run.started, entry["text"].split("\n")) for entry in run.of_kind("stacks")],
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    folder = files("torchward.render.report") / "page"
    environment.globals.update(
        clock=clock, place_of=place_of, style=Markup((folder / "report.css").read_text(encoding="utf-8"))
    )
    return environment.from_string((folder / "report.html").read_text(encoding="utf-8"))
