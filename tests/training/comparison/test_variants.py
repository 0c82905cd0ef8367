from training.comparison.variants import VARIANTS
from training.settings import PAPER_PRESET, GuardrailSettings, RunSettings


def test_variants_are_distinct_and_share_the_users_guardrails():
    base = RunSettings(guardrails=GuardrailSettings(max_loss=0.05))
    settings = {name: variant.build_settings(base, None) for name, variant in VARIANTS.items()}
    assert len({each.model_dump_json() for each in settings.values()}) == len(settings)
    assert {each.guardrails.max_loss for each in settings.values()} == {0.05}
    unconstrained = [name for name, each in settings.items() if not each.training.constrained]
    assert unconstrained == ["paper-unconstrained"]
    paper = base.with_changes(PAPER_PRESET).with_changes({"reward": {"target": "auto"}})
    assert settings["paper-unconstrained"] == paper
    assert settings["default"].model_dump() == base.model_dump()
