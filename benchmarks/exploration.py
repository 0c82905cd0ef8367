"""What exploring around a promoted policy costs in true satisfaction, local against uniform.

The policy is the simulator's best action for each segment. Expectations are exact over the actions.
"""

import numpy as np

from safro.exploration import UNIFORM_SHARE, compute_exploration_probabilities
from safro.fusion import Fusion, rank_candidates
from safro_cli.simulator.base import SHOWN, BaseWorld
from safro_cli.simulator.shop import Shop
from safro_cli.simulator.world import World

REQUEST_COUNT, RATE = 3000, 0.2


def describe_cost(world: BaseWorld) -> str:
    fusion, requests = Fusion(world.fusion), world.sample_requests(REQUEST_COUNT, seed=0)
    terms, actions = fusion.compute_terms(requests.scores), fusion.actions
    rankings = (rank_candidates(terms, weights)[:, :SHOWN] for weights in actions.weights)
    values = np.column_stack([world.compute_satisfaction(requests, top) for top in rankings])
    segment_sums = np.column_stack([np.bincount(requests.segment, v) for v in values.T])
    greedy = segment_sums.argmax(axis=1)[requests.segment]
    greedy_value = values[np.arange(REQUEST_COUNT), greedy].mean()
    gain = greedy_value - values[:, actions.production_index].mean()
    tables = (compute_exploration_probabilities(actions, share) for share in (1, UNIFORM_SHARE))
    uniform, local = (
        RATE * (greedy_value - (table[greedy] * values).sum(axis=1).mean()) / gain
        for table in tables
    )
    return f"uniform {uniform:.1%} of the gain, local {local:.1%}, ratio {local / uniform:.2f}"


if __name__ == "__main__":
    for world_type in (World, Shop):
        for number in range(4):
            print(f"{world_type.__name__} {number}: {describe_cost(world_type(number))}")
