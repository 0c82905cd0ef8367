"""The policies that `safro compare` trains, and their offline metrics."""
