"""Following a script's own `for` and `while` loops, and bringing them back to where a snapshot was taken."""
