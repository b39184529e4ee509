"""Runs many searches side by side, so that their requests fill the model's batches."""

from collections.abc import Iterator
from itertools import islice

from moorage.llm.search.backend import Backend
from moorage.llm.search.inquiry import Inquiry


def rounds(waiting: Iterator[Inquiry], backend: Backend, batch: int) -> Iterator[list[Inquiry]]:
    """After each batch, the searches that it ended and those still under way.

    The oldest go first, and one is begun only for a batch that has room, since a kill loses them.
    """
    under_way: list[Inquiry] = []
    while True:
        seated: list[Inquiry] = []
        room = batch
        while room > 0:
            if len(seated) == len(under_way):
                under_way += islice(waiting, 1)
            if len(seated) == len(under_way):
                break
            seated.append(under_way[len(seated)])
            room -= len(seated[-1].requests)
        if not seated:
            return
        outcomes = iter(backend.generate([each for one in seated for each in one.requests]))
        for inquiry in seated:
            inquiry.advance(list(islice(outcomes, len(inquiry.requests))))
        yield under_way
        under_way = [inquiry for inquiry in under_way if inquiry.requests]
