"""Writing one file: where it goes, filling it quickly, committing it atomically, and backing it up."""
