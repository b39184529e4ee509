from itertools import count

from moorage.policies.reasoning import STRATEGIES, Dpts, Ssdp
from moorage.policies.reasoning.budget import Drawn, Search
from moorage.policies.reasoning.tree import Limits

STEP, DEPTH = 10, 4


def searched(strategy, budget, score=None, answer=None, wording=None, cosine=0.0):
    """On solutions of four steps. The functions take a draw. Also gives each round's draws."""
    strategy, fresh, rounds = STRATEGIES.get(strategy, strategy), count(1), []
    search = Search(strategy, Limits(budget, STEP, 100), lambda *_: cosine)

    def drawn(draw):
        to_go = STEP * DEPTH - draw.parent.tokens
        tokens, number = min(to_go, draw.most_tokens), next(fresh)
        return Drawn(
            tokens,
            tokens == to_go,
            answer(draw) if answer else number,
            score(draw) if score else 0.9 - 0.1 * (draw.sibling % 4),
            wording(draw) if wording else number,
        )

    while draws := search.draws():
        rounds.append(draws)
        search.settle(list(map(drawn, draws)))
    return search, rounds


def winner(search):
    return search.standings()[0][1].answer


def test_dpts_starts_cold_where_adaptive_answers_with_one_solutions_tokens():
    assert searched("adaptive", 40)[0].standings()
    assert not searched("dpts", 360)[0].standings()
    assert searched("dpts", 400)[0].standings()


def test_dpts_gives_four_children_to_each_of_four_slots():
    _, rounds = searched("dpts", 1000)

    assert [len(draws) for draws in rounds[:3]] == [4, 16, 16]


def test_dpts_leaves_a_path_whose_score_falls_below_four_fifths_of_the_mean():
    def fourth_parent(third_score):
        search = Search(Dpts(slots=1, children=2), Limits(1000, STEP, 100), lambda *_: 0)
        for scores in (1, 0.85), (1, 0), (third_score, 0):
            search.draws()
            search.settle([Drawn(STEP, False, None, score, 0) for score in scores])
        return search.draws()[0].parent.depth

    assert (fourth_parent(0.81), fourth_parent(0.79)) == (3, 1)


def test_ssdp_keeps_the_best_of_like_siblings_and_runs_out_of_frontier():
    search, rounds = searched("ssdp", 10_000, score=lambda draw: draw.sibling / 4, cosine=0.75)

    assert search.spent_tokens == 4 * STEP * DEPTH
    assert {draws[0].parent.score for draws in rounds[1:]} == {0.75}
    assert searched("ssdp", 2000, cosine=0.74)[0].spent_tokens == 2000


def test_ssdp_gives_an_answer_that_it_merged_away_rather_than_none():
    search = Search(Ssdp(children=2), Limits(20, STEP, 100), lambda *_: 1)
    search.draws()
    search.settle([Drawn(STEP, False, None, 0.9, 1), Drawn(STEP, True, 7, 0.1, 2)])

    assert winner(search) == 7


def test_self_consistency_takes_the_majority_of_whole_solutions():
    search, _ = searched("self-consistency", 200, answer=lambda draw: min(draw.sibling, 2))

    assert [node.answer for node in search.tree.nodes[1:]] == [0, 1, 2, 2, 2]
    assert winner(search) == 2


def test_adaptive_widens_with_the_budget_and_uses_it_while_the_vote_is_open():
    (small, narrow), (large, wide) = searched("adaptive", 400), searched("adaptive", 4000)

    assert 3 * max(map(len, narrow)) < max(map(len, wide))
    assert small.spent_tokens > 360 and large.spent_tokens > 3600


def test_adaptive_stops_once_the_vote_is_settled():
    search, _ = searched("adaptive", 4000, answer=lambda _: 1)

    assert 2000 < search.spent_tokens < 2600


def test_adaptive_gives_the_better_steps_more_samples_and_revives_parked_ones():
    search, rounds = searched("adaptive", 2000, score=lambda draw: 0.9 - 0.01 * draw.sibling)

    first = [node for node in search.tree.root.children if node.children]
    assert len(first[1].children) > len(first[5].children)
    made_in = [-1, *(at for at, draws in enumerate(rounds) for _ in draws)]
    waits = [made_in[node.children[0].number] - made_in[node.number] for node in first]
    assert max(waits) > 1


def test_adaptive_does_not_depend_on_the_scorers_scale():
    def parents(low, step):
        _, rounds = searched("adaptive", 1000, score=lambda at: low + step * (at.sibling * 3 % 4))
        return [draw.parent.depth for draws in rounds for draw in draws], [
            len({draw.parent for draw in draws}) for draws in rounds
        ]

    assert parents(0, 0.25) == parents(0.9, 0.25 / 64)


def test_adaptive_counts_a_repeated_solution_once():
    numbers = count()
    kinds = {}

    def kind(draw):
        # Of the finished solutions, two differ and agree; all others are one and the same.
        if draw not in kinds:
            kinds[draw] = (
                min(next(numbers), 2) if draw.parent.depth == DEPTH - 1 else -len(kinds) - 1
            )
        return kinds[draw]

    search, _ = searched("adaptive", 400, lambda _: 1, lambda at: int(kind(at) == 2), kind)

    assert sum(node.answer == 1 for node in search.tree.nodes) > 2
    assert winner(search) == 0
