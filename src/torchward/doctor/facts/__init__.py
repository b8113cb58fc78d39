"""What the checks decide from: the job as the user describes it, and measurements of the machine."""
