"""A lake's Delta tables: the lock, staged files, commits and expiry."""
