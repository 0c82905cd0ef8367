"""The HTTP service behind `safro serve`."""
