"""Which rank holds up the others, from what `run` saw or from flight-recorder dumps."""
