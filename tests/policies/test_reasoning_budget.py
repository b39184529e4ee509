from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.policies.reasoning import STRATEGIES
from moorage.policies.reasoning.budget import Drawn, OverrunError, Search
from moorage.policies.reasoning.tree import Ask, Limits


@dataclass
class Spendthrift:
    def rounds(self, tree):
        while True:
            tree.left_tokens = 10**9
            yield [Ask(tree.root, 1000, whole=True), Ask(tree.nodes[-1], 1000)]

    def ballots(self, tree):
        return []


ALL = STRATEGIES | {"spendthrift": Spendthrift()}
SHARES = st.sampled_from([0, 0.1, 0.5, 1])


@pytest.mark.parametrize("name", ALL)
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    limits=st.builds(Limits, st.integers(1, 1500), st.integers(1, 120), st.integers(1, 600)),
    shares=st.tuples(SHARES, SHARES, SHARES),
    chance=st.randoms(use_true_random=True),
)
def test_no_strategy_ever_exceeds_its_budget(name, limits, shares, chance):
    """By the model's own count, in which a lost draw ran to its very end."""
    losing, finishing, alike = shares
    search = Search(ALL[name], limits, lambda a, b: float((a.number + b.number) % 10 < 10 * alike))
    generated = 0
    while draws := search.draws():
        assert all(draw.most_tokens > 0 and not draw.parent.ended for draw in draws)
        assert generated + sum(draw.most_tokens for draw in draws) <= limits.budget_tokens
        results = []
        for draw in draws:
            lost, finished = chance.random() < losing / 2, chance.random() < finishing
            tokens = chance.randint(0, draw.most_tokens) if finished else draw.most_tokens
            answer, score = chance.choice([None, 0, 1, 2]), chance.choice([0, 1, chance.random()])
            generated += draw.most_tokens if lost else tokens
            results.append(
                None if lost else Drawn(tokens, finished, answer, score, chance.randrange(50))
            )
        search.settle(results)
    assert generated <= search.spent_tokens <= limits.budget_tokens
    assert all(node.tokens <= limits.solution_tokens for node in search.tree.nodes)
    assert all(node.ended for _, node in search.standings())


def test_overrun_is_an_error():
    search = Search(STRATEGIES["adaptive"], Limits(100, 10, 50), lambda *_: 0)
    search.draws()

    with pytest.raises(OverrunError, match="11 tokens came where 10 were granted"):
        search.settle([Drawn(11, False, None, 1, 1)])


def test_lost_draw_is_paid_for_and_tried_again_with_other_luck():
    search = Search(STRATEGIES["dpts"], Limits(45, 10, 50), lambda *_: 0)
    search.draws()
    search.settle([None, *[Drawn(10, False, None, 1, 1)] * 3])

    assert search.draws() == [(search.tree.root, 4, 5, False)]
    assert (search.lost_tokens, search.spent_tokens) == (10, 45)
