"""Parsing input files into rows of the `events`, `feedback` and `activity` tables."""
