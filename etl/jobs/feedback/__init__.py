"""The Spark jobs that join `feedback` to `events`."""
