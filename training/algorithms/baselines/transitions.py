"""The replay buffer: each logged search, its outcomes, and the same user's next search."""

import numpy as np

from training.context import TrainingContext
from training.data.block import Rows, concatenate_rows
from training.data.examples import Block
from training.data.users import hash_block_users, sample_users
from training.models.reward_model import RewardModel

BUFFER_SEARCHES = 500_000
# A longer gap ends a visit. With a short one, abandoning for an hour would be an early return.
_VISIT_GAP_S = 6 * 3600
_DAY_S = 86_400
_MAX_RETURN_DAYS = 7  # labels look no further for a user's return


def build_transitions(context: TrainingContext, model: RewardModel) -> Rows:
    """Return the transitions of a sample of the training users."""
    blocks = sample_users(context.examples, "train", BUFFER_SEARCHES)
    return link_searches(
        concatenate_rows([_encode_searches(context, model, block) for block in blocks])
    )


def link_searches(rows: Rows) -> Rows:
    """Return `rows` sorted by `user` and `ts`, each with the next state and the return time.

    The next state of a user's last search is that search itself.
    """
    order = np.lexsort([rows["ts"], rows["user"]])
    rows = {name: values[order] for name, values in rows.items()}
    user, _, gap_s = (rows.pop(name) for name in ("user", "ts", "gap_s"))
    next_indices = np.arange(len(user)) + np.append(user[1:] == user[:-1], False)
    return rows | {
        "next_query": rows["query"][next_indices],
        "next_dense_features": rows["dense_features"][next_indices],
        "ends_visit": ~(gap_s <= _VISIT_GAP_S),
        "return_days": np.fmin(gap_s / _DAY_S, _MAX_RETURN_DAYS).astype(np.float32),
    }


def _encode_searches(context: TrainingContext, model: RewardModel, block: Block) -> Rows:
    request = context.encode_request(block, context.fusion.compute_terms(block.scores))
    engaged = context.get_feedback(block, context.profile.engagement) > 0
    return model.encode_state(request) | {
        "weights": context.get_logged_weights(block).astype(np.float32),
        "engagement": engaged.sum(axis=(1, 2), dtype=np.float32),
        "user": hash_block_users(block),
        "ts": block.ts,
        "gap_s": block.gap_s,
    }
