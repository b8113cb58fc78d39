"""Findings and runs for the terminal, as JSON and as HTML."""
