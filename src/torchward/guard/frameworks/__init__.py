"""Each framework's own way of saving, led through `guard.saves`. One file a framework."""
