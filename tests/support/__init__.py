"""Generators, reference implementations and fixtures that tests share."""
