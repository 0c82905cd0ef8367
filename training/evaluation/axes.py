"""Names for the indices of the axes that this package's arrays share.

searches  one row per logged search, written `b` in shapes
policies  CHALLENGER, INCUMBENT, PRODUCTION_POLICY
targets   the OUTCOMES of training.context, then the total of each guardrail metric
pools     see pools.py
"""

from training.context import OUTCOMES

CHALLENGER, INCUMBENT, PRODUCTION_POLICY = range(3)
COMPARED_POLICIES = {"challenger": CHALLENGER, "incumbent": INCUMBENT}

SATISFACTION = OUTCOMES.index("satisfaction")
FIRST_METRIC = len(OUTCOMES)
