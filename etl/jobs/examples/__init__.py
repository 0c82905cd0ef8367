"""The `examples` table: each labelled search with its candidates and its user's past."""
