"""Where search fails: the worst queries, their rewrites, and regressions."""

DEFAULT_DAYS = 35  # a week, and the four that it is compared with
