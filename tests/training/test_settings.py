import pytest
from pydantic import ValidationError

from training.settings import GuardrailSettings, RewardSettings, RunSettings, TrainingSettings


def test_named_settings_override_the_paper_preset():
    training = TrainingSettings(preset="paper", group_size=4)
    settings = RunSettings(training=training, reward=RewardSettings(top_k=5)).with_preset()
    assert (settings.training.method, settings.training.group_size) == ("drpo", 4)
    assert not settings.training.constrained
    assert settings.guardrails == GuardrailSettings()
    assert settings.reward == RewardSettings(
        top_k=5, engagement_source="logged", common_scale=False, target="label"
    )


def test_get_limit_prefers_per_objective_limit():
    guardrails = GuardrailSettings(limits={"revenue": 0, "click": 1})
    assert [guardrails.get_limit(name) for name in ("revenue", "click", "order")] == [0, 1, 0.02]


@pytest.mark.parametrize("values", [{"max_loss": 2}, {"limits": {"click": -0.1}}])
def test_limits_outside_the_unit_interval_are_rejected(values):
    with pytest.raises(ValidationError):
        GuardrailSettings(**values)
