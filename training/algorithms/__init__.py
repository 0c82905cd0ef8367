"""Training loops, rewards and policy objectives."""
