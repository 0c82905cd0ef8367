"""The sums from which `safro insights` finds failing queries and regressions."""
