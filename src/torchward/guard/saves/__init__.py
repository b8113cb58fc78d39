"""Saves that keep the last good checkpoint, outlast a full disk, and say why they failed."""
