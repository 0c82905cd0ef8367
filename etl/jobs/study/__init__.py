"""The sums over users from which the label study is estimated."""
