"""Running Arrow kernels on Spark: the session, tasks, and the exchange between them."""
