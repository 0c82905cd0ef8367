"""The Spark jobs. Each reads a snapshot of the lake, and returns totals or staged changes."""
