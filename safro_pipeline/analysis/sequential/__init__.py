"""The comparison of two arms of users that rollouts and `safro experiment` share."""
