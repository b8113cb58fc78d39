"""Stage 3: match each event against the signs in the catalogue of causes."""
