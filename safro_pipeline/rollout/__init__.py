"""Deciding, on evidence from users, which model is served to whom."""
