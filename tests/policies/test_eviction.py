import functools
import itertools
import random

from moorage.policies.history.eviction import NEVER, NOW, standing, victims


def next_use(reads, at, item):
    return reads.index(item, at) if item in reads[at:] else NEVER


def misses_by_policy(reads, room):
    held, misses = {}, 0
    for at, item in enumerate(reads):
        if item not in held:
            misses += 1
            if len(held) == room:
                ranked = sorted((standing(next_use(reads, at, i), held[i], 1), i) for i in held)
                (place,) = victims((each for each, _ in ranked), 1, NOW)
                del held[ranked[place][1]]
        held[item] = at
    return misses


def fewest_misses(reads, room):
    @functools.cache
    def best(at, held):
        if at == len(reads):
            return 0
        if (item := reads[at]) in held:
            return best(at + 1, held)
        options = [held] if len(held) < room else [held - {other} for other in held]
        return 1 + min(best(at + 1, each | {item}) for each in options)

    return best(0, frozenset())


def test_with_equal_sizes_no_choice_of_victims_misses_less():
    draw = random.Random(0)
    for _ in range(150):
        reads, room = draw.choices(range(7), k=24), draw.randint(1, 5)
        assert misses_by_policy(reads, room) == fewest_misses(reads, room)


def test_with_any_sizes_no_other_set_is_wanted_later_and_none_of_it_is_needless():
    draw = random.Random(1)
    for _ in range(300):
        uses = draw.sample(range(20), 7)
        held = sorted(standing(use, 0, draw.randint(1, 9)) for use in uses)
        need, wanted_at = draw.randint(1, 40), draw.randint(-1, 12)
        enough = [
            min(-each.minus_next_use for each in some)
            for count in range(1, 8)
            for some in itertools.combinations(held, count)
            if sum(each.size_bytes for each in some) >= need
        ]
        places = victims(held, need, wanted_at)
        if max(enough, default=-1) <= wanted_at:
            assert places is None
            continue
        sizes = [held[place].size_bytes for place in places]
        assert min(-held[place].minus_next_use for place in places) == max(enough)
        assert sum(sizes) - min(sizes) < need <= sum(sizes)


def test_without_hints_the_least_recently_used_goes():
    assert min([standing(NEVER, 5, 1), standing(NEVER, 2, 9), standing(3, 0, 1)]).used_at == 2
