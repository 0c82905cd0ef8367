import pytest

from tests.support.synthetic_examples import (
    IntentProblem,
    TradeOffProblem,
    create_context,
    write_examples,
)
from training.algorithms.reward_model import train_reward_model


@pytest.fixture(scope="session")
def intent_context(tmp_path_factory):
    lake = tmp_path_factory.mktemp("intent")
    write_examples(lake, IntentProblem())
    return create_context(lake, IntentProblem())


@pytest.fixture(scope="session")
def intent_model(intent_context):
    return train_reward_model(intent_context)[0]


@pytest.fixture(scope="session")
def trade_off_context(tmp_path_factory):
    lake = tmp_path_factory.mktemp("trade_off")
    write_examples(lake, TradeOffProblem(), 10_000)
    return create_context(lake, TradeOffProblem())


@pytest.fixture(scope="session")
def trade_off_model(trade_off_context):
    return train_reward_model(trade_off_context)[0]
