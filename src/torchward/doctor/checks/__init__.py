"""The checks, one file for each resource. Each is a pure function from facts to a `Check`; `checkup.py` lists them."""
