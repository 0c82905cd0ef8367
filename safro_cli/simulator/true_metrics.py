"""The true metrics of a trained policy, for `safro compare --world`."""

import tempfile

from safro import Ranker
from safro.bundle import Bundle
from safro_cli.simulator.base import BaseWorld
from safro_cli.simulator.serving import served_by
from safro_cli.simulator.sessions import Serve
from safro_cli.simulator.truth import Yardstick, closed_loop

_USER_COUNT, _DAY_COUNT = 2000, 14
_FIRST_SEED = 1_000_000  # so that the users are not those of a log


def serve_bundle(policy: Bundle) -> Serve:
    """Return a function that serves `policy` through a Ranker, with no exploration."""
    with tempfile.TemporaryDirectory() as directory:
        policy.write(directory)
        return served_by(Ranker.from_bundle(directory))


class TrueMetrics:
    """`max_loss` limits the oracle that `share_of_gain` is relative to."""

    def __init__(self, world: BaseWorld, max_loss: float) -> None:
        self._world, self._max_loss = world, max_loss
        self._yardstick = Yardstick(world, seed=_FIRST_SEED)

    def compute_metrics(self, policy: Bundle, seed: int) -> dict[str, float]:
        """Return the metrics of `policy` on new users, who are the same for one `seed`."""
        serve = serve_bundle(policy)
        outcomes = closed_loop(self._world, serve, _USER_COUNT, _DAY_COUNT, _FIRST_SEED + seed)
        changes = self._yardstick.compute_guardrail_changes(serve)
        return {
            **{f"true_{name}": value for name, value in outcomes._asdict().items()},
            **{f"true_change:{name}": change for name, change in changes.items()},
            "share_of_gain": self._yardstick.share_of_gain(serve, self._max_loss),
        }
