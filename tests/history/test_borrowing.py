"""Real MPI ranks that use each other's caches."""

import signal

import pytest

import moorage
from tests.history.cases import noise, same, segments

# Each snapshot is a frame, and a cache holds 16.
SETUP = """
        import psutil
        def noise(index):
            return np.frombuffer(np.random.default_rng(index).bytes(64 << 10), np.uint8)
        def own_flusher(history):
            while not history._engine.outflow.is_up:
                time.sleep(0.01)
            return psutil.Process().children()[0]
        def meet():
            request = comm.Ibarrier()
            while not request.Test():
                time.sleep(0.005)
"""


def test_overflow_is_held_flushed_given_back_and_released_by_peers(folder, start):
    source = """
        for plan in "flow", "greedy":
            with moorage.History(f"{folder}/{plan}", "1M", comm=comm, borrow=plan) as history:
                engine, flusher = history._engine, own_flusher(history)
                flusher.suspend()
                meet()
                if rank == 0:
                    # With every flusher stopped, only the others' caches can hold these.
                    for index in range(34):
                        history.put(index, noise(index))
                    history.hint(range(34))
                    assert all((history.get(i) == noise(i)).all() for i in range(34))
                    for index in range(0, 34, 2):
                        history.drop(index)
                meet()
                tell("held", plan, rank, (1 << 20) - engine.store.host.free_bytes)
                flusher.resume()
                history.flush()
                meet()
                tell("durable", plan, rank, history.last_durable)
                if rank == 0:
                    for index in range(1, 17, 2):
                        assert (history.get(index, drop=True) == noise(index)).all()
            assert engine.store.host.room_bytes == 1 << 20
        with moorage.History(folder + "/flow", "1M", comm=comm) as history:
            tell("reopened", rank, len(history))
        """
    job = start(SETUP + source, folder, ranks=3).finish()
    assert not job.errors
    assert all(int(line.split()[2]) > 0 for line in job.told("held"))
    assert sorted(job.told("reopened")) == ["0 9", "1 0", "2 0"]
    for plan in "flow", "greedy":
        assert f"{plan} 0 33" in job.told("durable")
        assert len(segments(folder / plan / "rank-00000")) > 1
        assert not segments(folder / plan / "rank-00001")
        with moorage.History(folder / plan / "rank-00000", readonly=True) as history:
            assert list(history) == list(range(17, 34, 2))
            assert all(same(history.get(index), noise(index)) for index in history)
    with pytest.raises(moorage.CheckpointError, match="histories of 3 ranks; pass a comm"):
        moorage.History(folder / "flow")


def test_a_lenders_death_costs_no_durable_snapshot(folder, start):
    source = """
        with moorage.History(folder, "1M", comm=comm) as history:
            flusher = own_flusher(history)
            if rank == 0:
                flusher.suspend()
                for index in range(40):
                    history.put(index, noise(index))
                flusher.resume()
                history.flush()
            meet()
            flusher.suspend()
            meet()
            if rank == 0:
                for index in range(40, 62):
                    history.put(index, noise(index))
                flusher.resume()
                tell("durable", history.last_durable)
            meet()
            if rank == 1:
                flusher.kill()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(60)
        """
    job = start(SETUP + source, folder, ranks=2).finish(status=128 + signal.SIGKILL)
    assert int(job.told("durable")[0]) >= 39
    # The lender wrote some of them.
    assert len({path.name[:-5] for path in segments(folder / "rank-00000")}) == 2
    with moorage.History(folder / "rank-00000") as history:
        assert list(history) == list(range(len(history)))
        assert 40 <= len(history) < 62
        assert all(same(history.get(index), noise(index)) for index in history)


def test_one_ranks_fault_reaches_all_and_one_that_leaves_holds_nobody_up(folder, start):
    source = """
        try:
            moorage.History(folder, "1M" if rank else "lots", comm=comm)
        except Exception as error:
            tell("opening", error)
        try:
            with moorage.History(folder, "1M", comm=comm) as history:
                for index in range(30):
                    history.put(index, noise(index))
                    if rank == 1 and index == 3:
                        raise ZeroDivisionError
                history.hint(reversed(history))
                assert all((history.get(i) == noise(i)).all() for i in reversed(history))
        except ZeroDivisionError:
            pass
        try:
            moorage.History(folder, comm=MPI.COMM_SELF)
        except moorage.CheckpointError as error:
            tell("fewer", error)
        never_closed = moorage.History(folder + "/open", "1M", comm=comm)
        never_closed.put(0, noise(rank))
        """
    job = start(SETUP + source, folder, ranks=2).finish()
    assert sorted(line[:20] for line in job.told("opening")) == [
        "cache='lots': not a ",
        "rank 0: cache='lots'",
    ]
    assert all("histories of 2 ranks" in line for line in job.wait_until_told("fewer", 2))
    for name, count in ("rank-00000", 30), ("rank-00001", 4), ("open/rank-00001", 1):
        with moorage.History(folder / name, readonly=True) as history:
            assert len(history) == count


def test_what_is_lent_is_safe_from_a_slow_start_a_failing_lender_and_an_early_finalize(
    folder, start
):
    source = """
        import resource
        from moorage.history import journal
        def fill(history, count=22):
            for index in range(count * (rank == 0)):
                history.put(index, noise(index))
        def fill_with_flushers_stopped(history):
            flusher = own_flusher(history)
            flusher.suspend()
            meet()
            fill(history)
            meet()
            flusher.resume()

        begin = journal.begin
        journal.begin = lambda *given: (time.sleep(0.5 * (rank == 0)), begin(*given))
        with moorage.History(folder + "/slow", "1M", comm=comm) as history:
            fill(history, 40)
        journal.begin = begin

        with moorage.History(folder + "/failing", "1M", comm=comm) as history:
            if rank == 1:
                own_flusher(history).rlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            fill_with_flushers_stopped(history)

        # As on the nodes' own disks, each rank's folder is out of the other's sight.
        os.makedirs(f"{folder}/apart-{rank}/rank-00000", exist_ok=True)
        with moorage.History(f"{folder}/apart-{rank}", "1M", comm=comm) as history:
            fill(history)

        history = moorage.History(folder + "/final", "1M", comm=comm)
        fill_with_flushers_stopped(history)
        MPI.Finalize()
        """
    job = start(SETUP + source, folder, ranks=2).finish()
    (line,) = job.errors.splitlines()
    assert line == "moorage: ranks borrow no cache: that needs one directory that all of them see"
    for name, count in ("slow", 40), ("failing", 22), ("apart-0", 22), ("final", 22):
        with moorage.History(folder / name / "rank-00000", readonly=True) as history:
            assert [same(history.get(index), noise(index)) for index in history] == [True] * count
