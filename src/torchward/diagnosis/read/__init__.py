"""Stage 1: from the bytes of a log to the lines that the program printed."""
