"""Statistical analyses of published labels."""
