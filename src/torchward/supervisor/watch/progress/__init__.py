"""Whether the job and each of its ranks is getting on: stalls, hangs and stragglers."""
