"""The options of `safro serve`, which the supervisor passes to each worker."""

from pydantic import BaseModel, ConfigDict, SecretStr

from safro.fusion_settings import FusionSettings
from safro.ranker import Ranker


class ServerOptions(BaseModel):
    """`source` is a lake's location, or a bundle's if `is_bundle`. `fusion` replaces it."""

    model_config = ConfigDict(frozen=True)

    source: str
    is_bundle: bool
    fusion: FusionSettings | None  # read once, so that a restarted worker serves the same weights
    model: str | None
    host: str
    port: int
    worker_count: int
    reload_interval_s: float
    token: SecretStr | None
    decision_log: str | None
    loads_histories: bool

    def load_ranker(self) -> Ranker:
        """Return a Ranker for `source`."""
        if self.fusion:
            return Ranker.from_weights(self.fusion)
        if self.is_bundle:
            return Ranker.from_bundle(self.source)
        return Ranker.load(self.source, self.model)
