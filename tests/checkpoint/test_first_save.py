"""A save into a pool that nothing has touched, and the touching that goes on beside it."""

import errno
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import moorage
from moorage import CheckpointError
from moorage.checkpoint.capture import link, mover
from moorage.checkpoint.capture.slots import Slots
from moorage.checkpoint.capture.toucher import Toucher
from moorage.checkpoint.pages import Pages, new_shared
from moorage.checkpoint.pool import Pool
from moorage.protocol.flusher import Grant, NoRoom
from tests.checkpoint.jobs import flushers_of, pool_bytes
from tests.checkpoint.states import bits, filled, restored_step, save
from tests.support import wait_for

SLOT = 4 << 20


def noise(size_bytes=6 * SLOT):
    random = np.random.default_rng(0)
    small = {str(index): random.random(index % 7) for index in range(1500)}
    return small | {"large": random.random(size_bytes // 8), "strided": random.random((90, 70)).T}


def slots_of(ckpt):
    return ckpt._writer.link.slots


@pytest.fixture
def untouched_writes(monkeypatch):
    """The size of each."""
    sizes = []

    def pwritev(*arguments, real=mover._pwritev):
        sizes.append(real(*arguments))
        return sizes[-1]

    monkeypatch.setattr(mover, "_pwritev", pwritev)
    return sizes


@pytest.fixture
def late_toucher(monkeypatch):
    """It begins once the event is set, and till then nothing waits for it."""
    begin = threading.Event()

    def work(toucher, real=Toucher._work):
        begin.wait()
        real(toucher)

    monkeypatch.setattr(Toucher, "_work", work)
    monkeypatch.setattr(Toucher, "slots_to_skip", lambda _, wanted, touched: wanted - touched)
    yield begin
    begin.set()


@pytest.fixture
def stuck(monkeypatch):
    """Eight bare slots, whose toucher is in its first touch until the event is set."""
    go_on = threading.Event()

    def touch(*arguments, real=Pages.touch):
        go_on.wait()
        real(*arguments)

    monkeypatch.setattr(Pages, "touch", touch)
    slots = Slots(Pages(new_shared(8 * SLOT), 8 * SLOT), SLOT, may_allocate=True)
    slots.expect(8 * SLOT)
    slots.receive(Grant(list(range(0, 8 * SLOT, SLOT)), is_bare=True))
    wait_for(lambda: slots._toucher.current == 0, "the first touch")
    yield slots, go_on
    go_on.set()
    slots.stop_touching()


def test_first_save_lands_in_untouched_slots_and_later_ones_in_touched(
    folder, late_toucher, untouched_writes
):
    state = noise()
    with moorage.Checkpointer(folder, pool=8 * SLOT) as ckpt:
        ckpt.save(1, state).wait()
        assert sum(untouched_writes) >= 5 * SLOT
        late_toucher.set()
        slots = slots_of(ckpt)
        wait_for(lambda: len(slots._idle) == 8 and slots.are_all_touched, "all to be touched")
        untouched_writes.clear()
        ckpt.save(2, state).wait()
        assert not untouched_writes
    assert bits(moorage.load(folder, 1)) == bits(moorage.load(folder, 2)) == bits(state)


def test_lazy_first_save_passes_the_fence_with_nothing_touched(
    folder, late_toucher, untouched_writes
):
    weight = torch.nn.Parameter(torch.rand(SLOT))
    optimizer, before = torch.optim.SGD([weight], lr=1), weight.detach().clone()
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.save(1, {"model": torch.nn.ParameterList([weight]), "optimizer": optimizer})
        weight.grad = torch.ones(SLOT)
        optimizer.step()
    assert sum(untouched_writes) >= 4 * SLOT
    assert torch.equal(moorage.load(folder)["model"]["0"], before)


def test_touching_slots_that_hold_a_save_changes_none_of_its_bytes(folder, late_toucher):
    state = noise()
    with moorage.Checkpointer(folder, pool=16 * SLOT) as ckpt:
        ckpt.save(1, state).wait()
        slots = slots_of(ckpt)
        before = os.pread(slots.pages.fd, 16 * SLOT, 0)
        assert not slots.are_all_touched
        late_toucher.set()
        wait_for(lambda: slots.are_all_touched, "all to be touched")
        assert np.array_equal(slots.memory, np.frombuffer(before, np.uint8))
        ckpt.restore(state)
        assert set(ckpt.restored_from) == {"memory"}


@pytest.mark.parametrize("pool", [4 * SLOT, 16 * SLOT], ids=["streams", "fits"])
def test_save_that_races_the_toucher_is_right(folder, pool):
    save(folder, 1, state := noise(10 * SLOT), pool=pool)
    assert bits(moorage.load(folder)) == bits(state)


def test_capture_takes_the_slots_that_the_toucher_would_reach_last(stuck):
    slots, _ = stuck
    taken = slots.take(8, 8, pytest.fail)
    assert 1 < len(taken) < 8
    assert taken == list(range(0, 8 * SLOT, SLOT))[-len(taken) :]


def test_capture_waits_for_touched_slots_where_that_is_quicker(stuck):
    slots, go_on = stuck
    slots.pages.costs = slots.pages.costs._replace(untouched=1e-3)
    assert slots.take(1, 8, go_on.set) == [0]
    assert slots.is_touched(0, SLOT)


@pytest.mark.parametrize("leave", [lambda slots: slots.surrender(8), Slots.stop_touching])
def test_slots_that_have_gone_back_are_not_touched_into_being_again(stuck, leave):
    slots, go_on = stuck
    toucher = slots._toucher
    with ThreadPoolExecutor(1) as thread:
        left = thread.submit(leave, slots)
        wait_for(lambda: toucher._is_stopped or not toucher.due, "the slots to be on their way")
        was_early = left.done()
        go_on.set()
    assert not was_early
    slots.memory.obj.madvise(mmap.MADV_REMOVE)
    with slots._changed:
        assert toucher.current is None
    assert os.fstat(slots.pages.fd).st_blocks == 0


def test_job_allocates_nothing_in_a_node_daemons_pool(folder, new_daemon, monkeypatch):
    daemon = new_daemon(trap=("starve", 2), pool_bytes=16 * SLOT)
    monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.save(1, filled(1, SLOT)).wait()
        wait_for(lambda: slots_of(ckpt).are_all_touched, "all to be touched")
        assert pool_bytes(daemon.flusher.pid) == 2 * SLOT
    assert restored_step(folder, SLOT) == 1


@pytest.fixture
def starve(new_daemon, monkeypatch):
    """As with the job's own flusher, where the kernel has memory for so few slots."""

    def use(slots_of_job, slots_of_flusher):
        daemon = new_daemon(trap=("starve", slots_of_flusher), pool_bytes=16 * SLOT)
        monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
        made = []

        def new_slots(pages, chunk_bytes, may_allocate):
            made.append(Slots(pages, chunk_bytes, may_allocate=True))
            return made[-1]

        def has_none(at):
            return at >= slots_of_job * SLOT and at - at % SLOT in made[-1]._bare

        def touch(pages, start, size_bytes, real=Pages.touch):
            if has_none(start):
                raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
            real(pages, start, size_bytes)

        def write(slots, run, real=mover._write_untouched):
            return not any(has_none(at) for _, at, _ in run) and real(slots, run)

        monkeypatch.setattr(link, "Slots", new_slots)
        monkeypatch.setattr(Pages, "touch", touch)
        monkeypatch.setattr(mover, "_write_untouched", write)
        return daemon

    return use


@pytest.mark.parametrize(("of_job", "of_flusher"), [(0, 1), (2, 2)])
def test_first_save_streams_when_bare_slots_get_no_pages(folder, starve, of_job, of_flusher):
    daemon = starve(of_job, of_flusher)
    with moorage.Checkpointer(folder) as ckpt:
        for step in (1, 2):
            ckpt.save(step, filled(step, SLOT)).wait()
        assert pool_bytes(daemon.flusher.pid) <= (of_job + of_flusher) * SLOT
    assert restored_step(folder, SLOT) == 2


def test_first_save_says_so_when_no_slot_gets_pages(folder, starve):
    starve(0, 0)
    with moorage.Checkpointer(folder) as ckpt, pytest.raises(CheckpointError, match="no shared"):
        ckpt.save(1, filled(1, SLOT)).wait()


def test_client_hears_of_no_room_though_its_bare_slots_come_back_by_turns(monkeypatch):
    pool = Pool(4 * SLOT)
    pool.want(loan := pool.open_loan(None), 4 * SLOT, capturing=True)
    first, *rest = pool.next_offer(loan).offsets

    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    pool.note_returned(loan, [first])
    offers = []
    threading.Thread(target=lambda: offers.append(pool.next_offer(loan)), daemon=True).start()
    wait_for(lambda: loan.wanted == 3, "the first refusal")
    pool.note_returned(loan, rest)
    wait_for(lambda: offers, "an answer")
    assert isinstance(offers[0], NoRoom)


def test_refused_write_through_the_descriptor_costs_no_save(folder, late_toucher, monkeypatch):
    monkeypatch.setattr(mover, "_pwritev", lambda *_: -1)
    save(folder, 1, state := noise())
    assert bits(moorage.load(folder)) == bits(state)


def test_own_flusher_starts_with_the_checkpointer_unless_there_is_something_to_restore(folder):
    with moorage.Checkpointer(folder) as ckpt:
        early = wait_for(flushers_of, "a flusher")
        ckpt.save(1, filled(1))
        assert flushers_of() == early
    with moorage.Checkpointer(folder) as ckpt:
        assert not ckpt._writer._child
        ckpt.restore(filled(0))
        wait_for(flushers_of, "a flusher")
