"""`run`, outside the job: start, watch, signal, restart."""
