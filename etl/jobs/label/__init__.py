"""The jobs of `safro label`: stage the input rows, relabel by user, write the final files."""
