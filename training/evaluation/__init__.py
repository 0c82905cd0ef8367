"""Off-policy evaluation of a policy on logged searches, and the promotion rule (gate.py)."""
