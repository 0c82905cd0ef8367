"""Reading the `examples` table."""
