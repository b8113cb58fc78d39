"""Writing a loadable copy of a damaged file."""
