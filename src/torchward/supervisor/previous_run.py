"""Say why the job's previous run ended, if that run was killed before it could."""

from dataclasses import replace

from torchward.findings import Finding
from torchward.findings.shell import shell_path
from torchward.record.reading.history import previous_run
from torchward.record.writer import RecordWriter


def previous_run_findings(record: RecordWriter) -> list[Finding]:
    """Return, as warnings for this run, what is known of a previous one that was cut off."""
    if (run := previous_run(record)) is None or run.report:
        return []
    from torchward.diagnosis.rank.cut_off import cut_off_findings

    pointer = f"for that run: torchward report {shell_path(run.path)}"
    return [
        replace(finding, severity="warning", details=(*finding.details, pointer))
        for finding in cut_off_findings(run, subject="The job's previous run")
    ]
