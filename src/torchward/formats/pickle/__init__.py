"""Reading and rewriting pickles without running any code from them."""
