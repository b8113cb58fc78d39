"""`torchward doctor`: `facts/` measures the machine, `checks/` judges the facts, `checkup.py` runs every check."""

from torchward.doctor.quick import quick_checks

__all__ = ["quick_checks"]
