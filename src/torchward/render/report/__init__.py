"""The output of `runs` and `report`, for the terminal and as an HTML page."""
