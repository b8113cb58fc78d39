"""Causes in the installed software: drivers, builds of torch, native libraries and compilers."""
