"""The results of `safro compare`: their summary, its tables, and its plots."""
