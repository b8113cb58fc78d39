"""Adapters that route each framework's saves through `guard.saves`."""
