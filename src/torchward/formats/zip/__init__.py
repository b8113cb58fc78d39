"""Zip archives: the directory, the records and their checksums."""
