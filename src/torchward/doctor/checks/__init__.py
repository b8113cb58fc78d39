"""One file per check. Each is a pure function from facts to a `Check`; `checkup.py` lists them."""
