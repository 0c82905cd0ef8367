"""The actor-critic methods that the paper compares with. They learn from logged transitions."""
