"""The per-day metrics that the drift check compares."""
