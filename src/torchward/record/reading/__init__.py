"""Reading records back: one run, the runs that make up a job, and finding the job that the user means."""
