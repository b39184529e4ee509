"""One process and its node daemon: notices in, progress out."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import moorage
from moorage.protocol.job import Finished, Progress, Withdrawn
from tests.checkpoint.jobs import checkpoints
from tests.checkpoint.states import filled, restored_step, save
from tests.support import wait_for


@pytest.fixture
def ckpt(folder, daemon):
    with moorage.Checkpointer(folder, keep=9) as opened:
        opened.restore({})
        yield opened


@pytest.fixture
def tick_in_background(ckpt):
    with ThreadPoolExecutor(1) as thread:
        yield lambda step: thread.submit(ckpt.tick, step, filled(step))


def deliver(daemon, ckpt, **options):
    notice = daemon.notify(**{"lease_s": 20} | options)
    wait_for(lambda: ckpt.notice == notice, "the notice to arrive")
    return notice


def test_notice_saves_then_waits_until_withdrawn(folder, daemon, ckpt, tick_in_background, capfd):
    assert ckpt.notice is None
    notice = deliver(daemon, ckpt)
    assert (ckpt.notice.reason, ckpt.notice.deadline) == ("preemption", notice.deadline)
    began = time.time()
    tick = tick_in_background(5)
    daemon.wait_until_waiting()
    assert moorage.load(folder, step=5)["x"][0] == 5
    assert began <= daemon.progress[-1].durable_at <= time.time()
    assert not tick.done()
    daemon.send(Withdrawn())
    tick.result(10)
    daemon.wait_until_waiting(False)
    ckpt.tick(6, filled(6))
    assert ckpt.notice is None
    assert len(checkpoints(folder)) == 1
    assert capfd.readouterr().err == "moorage: notice 1\n"


def test_wait_outlasts_the_daemon_and_ends_with_the_renewed_lease(daemon, ckpt, tick_in_background):
    deliver(daemon, ckpt)
    tick = tick_in_background(1)
    daemon.wait_until_waiting()
    first = deliver(daemon, ckpt, lease_s=2)
    renewed = deliver(daemon, ckpt, lease_s=2.5)
    daemon.stop()
    tick.result(10)
    assert time.time() >= renewed.expires_at > first.expires_at


def test_lapsed_notice_is_ignored_and_honoured_if_it_comes_back(
    folder, daemon, ckpt, tick_in_background
):
    deliver(daemon, ckpt)
    tick = tick_in_background(1)
    daemon.wait_until_waiting()
    daemon.notify(lease_s=0)
    tick.result(10)
    daemon.wait_until_waiting(False)
    ckpt.tick(2, filled(2))
    assert len(checkpoints(folder)) == 1
    deliver(daemon, ckpt)
    tick = tick_in_background(3)
    wait_for(lambda: len(checkpoints(folder)) == 2, "a second save")
    daemon.wait_until_waiting()
    daemon.send(Withdrawn())
    tick.result(10)


def test_time_limit_notice_causes_one_save_and_no_wait(folder, daemon, ckpt, capfd):
    for step, id in enumerate([1, 1, 1, 2**60, 2**60]):
        deliver(daemon, ckpt, id=id, wait=False)
        ckpt.tick(step, filled(step))
    ckpt.close()
    assert len(checkpoints(folder)) == 2
    assert restored_step(folder) == 3
    assert not any(progress.waiting for progress in daemon.progress)
    assert len(capfd.readouterr().err.splitlines()) == 2


def test_job_is_not_reported_waiting_if_its_save_fails(daemon, ckpt):
    deliver(daemon, ckpt)
    with pytest.raises(moorage.CheckpointError):
        ckpt.tick(1, {"bad": object()})
    ckpt.close()
    assert not any(progress.waiting for progress in daemon.progress)


def test_durable_save_is_reported_without_a_further_call(daemon, ckpt):
    began = time.time()
    ckpt.save(1, filled(1))
    progress = wait_for(lambda: [p for p in daemon.progress if p.durable_at], "the report")[0]
    assert began <= progress.durable_at < progress.durable_at + progress.save_s <= time.time()


def test_restored_checkpoint_is_not_reported_as_this_runs(folder, new_daemon, monkeypatch):
    save(folder, 1, filled(1))
    daemon = new_daemon()
    monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
    assert restored_step(folder) == 1
    wait_for(lambda: Finished() in daemon.heard, "the end")
    assert daemon.heard == [Progress(), Finished()]


def test_step_time_is_reported_when_it_changes_and_not_at_every_tick(daemon, ckpt):
    for step in range(2000):
        ckpt.tick(step, {})
    wait_for(lambda: any(p.tick_s is not None for p in daemon.progress), "a step time")
    time.sleep(0.3)  # One long step.
    ckpt.tick(2000, {})
    wait_for(lambda: daemon.progress[-1].tick_s >= 0.3, "the longer step time")
    assert len(daemon.progress) < 20


def test_restarted_daemon_hears_the_whole_standing(daemon, new_daemon, ckpt, tick_in_background):
    deliver(daemon, ckpt)
    tick = tick_in_background(1)
    daemon.wait_until_waiting()
    daemon.stop()
    restarted = new_daemon(daemon.path)
    restarted.wait_until_waiting()
    assert restarted.progress[0] == daemon.progress[-1]
    restarted.send(Withdrawn())
    tick.result(10)


def test_garbage_from_the_daemon_costs_only_the_connection(daemon, ckpt):
    wait_for(lambda: daemon.lines, "the job to connect")[0].send(b"\xff")
    wait_for(lambda: len(daemon.lines) == 2, "the job to connect again")
    assert deliver(daemon, ckpt) == ckpt.notice


def test_block_that_ends_with_an_exception_is_not_finished(folder, daemon):
    with pytest.raises(KeyError), moorage.Checkpointer(folder) as ckpt:
        ckpt.save(1, {"a": 1})
        raise KeyError
    wait_for(lambda: daemon.lines and daemon.lines[0].fileno() < 0, "the line to close")
    assert Finished() not in daemon.heard
    assert moorage.load(folder) == {"a": 1}


@pytest.mark.parametrize(("handler", "status"), [("default", -signal.SIGTERM), ("flag", 3)])
def test_sigterm_ends_the_wait(folder, daemon, start, handler, status):
    job = start(
        """
        stop = []
        if sys.argv[2] == "flag":
            signal.signal(signal.SIGTERM, lambda *_: stop.append(1))
        with moorage.Checkpointer(folder) as ckpt:
            while not stop:
                time.sleep(0.01)
                ckpt.tick(1, {})
            sys.exit(3)
        """,
        folder,
        handler,
    )
    daemon.notify(lease_s=300)
    daemon.wait_until_waiting()
    job.process.terminate()
    assert job.process.wait(5) == status


@pytest.mark.parametrize("handler", ["stop.append(1)", "sys.exit()"])
def test_job_that_handles_sigterm_does_not_wait_for_a_flush_behind_it(
    folder, new_daemon, start, handler
):
    daemon = new_daemon(trap=("stall", "pwrite:"))
    source = f"""
        stop = []
        signal.signal(signal.SIGTERM, lambda *_: {handler})
        with moorage.Checkpointer(folder) as ckpt:
            while not stop:
                time.sleep(0.01)
                ckpt.tick(1, {{"a": 1}})
    """
    job = start(source, folder, env={"MOORAGE_SOCKET": daemon.path})
    daemon.notify(lease_s=300, flush_behind=True)
    wait_for(lambda: daemon.progress and daemon.progress[-1].captured, "the capture")
    job.process.terminate()
    assert job.process.wait(8) == 0
    assert Finished() not in daemon.heard
    daemon.end_stall()
    wait_for(lambda: checkpoints(folder), "the commit")
    assert moorage.load(folder) == {"a": 1}
