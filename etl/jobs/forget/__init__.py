"""Finding and removing the rows of forgotten users."""
