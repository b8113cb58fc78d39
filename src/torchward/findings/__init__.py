"""`Finding`, the error types, and a finding as plain text."""

from torchward.findings.errors import DamagedCheckpoint, SaveError
from torchward.findings.finding import Confidence, Evidence, Finding, Fix, Severity, root_cause
from torchward.findings.text import as_text, printable

__all__ = [
    "Confidence",
    "DamagedCheckpoint",
    "Evidence",
    "Finding",
    "Fix",
    "SaveError",
    "Severity",
    "as_text",
    "printable",
    "root_cause",
]
