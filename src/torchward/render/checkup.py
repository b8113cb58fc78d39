"""The output of `doctor`: one line per check, then the findings, then the verdict."""

import click

from torchward.doctor.checkup import Checkup
from torchward.findings import printable
from torchward.findings.units import count
from torchward.render.json import print_json
from torchward.render.terminal import print_findings, style


def print_checkup(checkup: Checkup) -> None:
    width = max(len(check.name) for check in checkup.checks)
    for title, checks in checkup.sections.items():
        click.echo(title)
        for check in checks:
            status = style("source" if check.skipped else check.status, f"{check.status:<7}")
            click.echo(f"  {status}  {check.name:<{width}}  {printable(check.fact)}")
    click.echo()
    if checkup.findings:
        print_findings(checkup.findings)
        click.echo()
    click.echo(_verdict(checkup))


def print_checkup_json(checkup: Checkup) -> None:
    print_json(
        findings=[finding.to_dict() for finding in checkup.findings],
        checks=[{"name": check.name, "status": check.status, "fact": check.fact} for check in checkup.checks],
    )


def _verdict(checkup: Checkup) -> str:
    statuses = [check.status for check in checkup.checks]
    errors, warnings, passed = statuses.count("error"), statuses.count("warning"), statuses.count("ok")
    tally = f"{count(errors, 'error')}, {count(warnings, 'warning')}, {passed} passed."
    if errors:
        return f"{style('error', 'The job is likely to fail here.')} {tally}"
    if warnings:
        return f"{style('warning', 'Nothing is sure to stop the job.')} {tally}"
    return f"{style('ok', 'Nothing found that would stop the job.')} {tally}"
