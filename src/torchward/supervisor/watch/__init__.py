"""Watching a job from outside: sampling, forecasts and hangs."""
