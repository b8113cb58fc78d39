"""The wrappers around `open`, `os` and `shutil.rmtree`. `pathlib`, `logging` and the guarded savers all end in these.

Each operation goes to the overlay while the job catches up, and to the disk otherwise. It is recorded in the journal,
if there is one at the moment.
"""
