"""How each kind of object is walked, saved and restored."""
