"""The one place that writes checkpoints."""
