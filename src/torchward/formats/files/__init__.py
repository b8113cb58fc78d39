"""Checking one file: `identify` finds its format, and `verify` hands it to the module for that format."""
