"""Stage 2: from lines to events, which are exceptions with their tracebacks and single messages."""
