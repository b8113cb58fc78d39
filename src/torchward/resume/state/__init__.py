"""Everything that a script's variables lead to: finding what its loop has changed, and putting that back."""
