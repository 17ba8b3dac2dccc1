import pytest

from tests.emu.cann.card import Card


@pytest.fixture
def open_card():
    """Makes cards, and checks at the end that they leak nothing and saw no misuse."""
    cards = []

    def make(*arguments, **options):
        cards.append(Card(*arguments, **options))
        return cards[-1]

    yield make
    for each in cards:
        each.close()
        assert each.runtime.report() == []


@pytest.fixture
def a2(open_card):
    return open_card("ascend910b4")


@pytest.fixture
def a5(open_card):
    return open_card("ascend950")
