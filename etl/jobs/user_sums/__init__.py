"""Sums by arm, day and user bucket, for experiments and rollouts."""
