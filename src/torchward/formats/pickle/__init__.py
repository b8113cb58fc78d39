"""Read and rewrite pickles without running any code from them."""
