"""Run by torchrun: trains on the intent problem, and writes this process's result as JSON."""

import hashlib
import json
import sys
from pathlib import Path

from tests.support.synthetic_examples import (
    IntentProblem,
    compute_mean_weights,
    create_context,
)
from training import distributed
from training.algorithms.policy_training import fit_policy
from training.algorithms.reward_model import train_reward_model
from training.models.export import export_bundle

lake = Path(sys.argv[1])
with distributed.open_process_group():
    context = create_context(lake, IntentProblem())
    model, _ = train_reward_model(context)
    policy, _ = fit_policy(context, model)
    agent_context = context.with_changes(training={"method": "rlur", "policy_epochs": 1})
    networks = (model, policy, fit_policy(agent_context, model)[0])
    state = b"".join(t.numpy().tobytes() for n in networks for t in n.state_dict().values())
    bundle = export_bundle(policy, context, "run")
    result = {
        "row_count": sum(map(len, context.read_training_blocks())),
        "digest": hashlib.sha256(state).hexdigest(),
        **{verb: compute_mean_weights(bundle, verb).tolist() for verb in ("learn", "funny")},
    }
    (lake / f"{distributed.get_rank()}.json").write_text(json.dumps(result))
