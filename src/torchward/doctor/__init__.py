"""Preflight checks: host facts in, findings out."""

from torchward.doctor.quick import quick_checks

__all__ = ["quick_checks"]
