"""The speed of `safro label`, against the release and against plain Spark and DuckDB."""
