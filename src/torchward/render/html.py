"""A run as one HTML page. It has no script, and asks the network for nothing."""

from importlib.resources import files

import jinja2
from markupsafe import Markup

from torchward.findings import printable, root_cause
from torchward.findings.text import place_of
from torchward.record.reader import Run
from torchward.render import plots, story

_MOMENTS = 200


def run_as_html(run: Run) -> str:
    earlier = story.earlier_failures(run)
    findings = [*run.findings, *(finding for _, finding in earlier)]
    resources = story.resources(run)
    culprit = story.culprit(findings, resources)
    tone, outcome = story.outcome(run)
    saves = run.of_kind("checkpoint")
    quoted = {evidence.text.strip() for finding in findings for evidence in finding.evidence} - {""}
    return _template().render(
        run=run,
        tone=tone,
        outcome=outcome,
        root=root_cause(run.findings) if run.exit_code else None,
        earlier=earlier,
        explanation=story.explanation(run),
        exception=story.exception_lines(run),
        command=story.command_line(run),
        started=story.start_time(run),
        attempts=max((entry["attempt"] for entry in run.of_kind("attempt-started")), default=0),
        saves=story.saves(run),
        last_save=story.save_text(run, saves[-1]) if saves else None,
        lead_plot=plots.plot(run, culprit) if culprit else None,
        plots=[plots.plot(run, resource) for resource in resources if resource is not culprit],
        ticks=plots.time_ticks(run),
        marks=plots.marks(run),
        timeline=list(story.timeline(run))[-_MOMENTS:],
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
    folder = files("torchward.render") / "page"
    environment.globals.update(
        clock=story.clock, place_of=place_of, style=Markup((folder / "report.css").read_text(encoding="utf-8"))
    )
    return environment.from_string((folder / "report.html").read_text(encoding="utf-8"))
