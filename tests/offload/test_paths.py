"""Where the state goes, what a step moves, and what becomes of a path that is full or fails."""

import contextlib
import errno
import itertools
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch

import moorage
from moorage.checkpoint.frames import blocks
from moorage.offload import OffloadedAdamW, OffloadError, scratch
from tests.offload.emulated import Line
from tests.offload.training import assert_same, expected, parameters, train
from tests.support import require, wait_for

SHAPES = [(1 << 18,)]


def open_in(*folders):
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if Path(os.readlink(link)).parent in folders:
                found.append(link)
    return found


class Disks:
    """Sees every transfer. `before` may slow it or make it fail."""

    def __init__(self, monkeypatch):
        self.moved, self.before = [], lambda way, folder: None
        for way in ("read", "write"):
            monkeypatch.setattr(blocks, way, self._watching(way, getattr(blocks, way)))

    def _watching(self, way, move):
        def watched(fd, extents, views):
            folder = Path(os.readlink(f"/proc/self/fd/{fd}")).parent.name
            self.before(way, folder)
            self.moved.append((way, folder, len(views[0])))
            move(fd, extents, views)

        return watched

    def fail(self, way, folders, number, after=0):
        left = iter(range(after))

        def before(asked, folder):
            if asked == way and folder in folders and next(left, None) is None:
                raise OSError(number, os.strerror(number))

        self.before = before


@pytest.fixture
def disks(monkeypatch):
    return Disks(monkeypatch)


@pytest.fixture
def params():
    return parameters(torch.bfloat16, SHAPES)


@pytest.fixture
def optimizer(params, paths):
    made = OffloadedAdamW(params, paths=paths, host_cache="768K")
    yield made
    made.close()


def test_a_step_reads_and_writes_once_just_what_the_cache_cannot_hold(params, optimizer, disks):
    train(optimizer, params, 2)
    beyond_bytes = 12 * params[0].numel() - (768 << 10)
    for _ in range(3):
        disks.moved.clear()
        train(optimizer, params, 1)
        for way in ("read", "write"):
            assert sum(size for each, _, size in disks.moved if each == way) == beyond_bytes


def test_reads_and_writes_of_both_paths_overlap(params, optimizer, disks):
    train(optimizer, params, 1)
    seen, all_seen = set(), threading.Event()

    def hold_the_first_read(way, folder):
        if way == "read" and not seen:
            seen.add(folder)
            assert all_seen.wait(30)
        elif seen:
            seen.add((way, folder))
            if len(seen) > 3:
                all_seen.set()

    disks.before = hold_the_first_read
    train(optimizer, params, 1)
    assert all_seen.is_set()


def test_state_is_spread_by_the_rates_and_moves_when_they_change(params, optimizer, paths, disks):
    lines = {"local": Line(80), "shared": Line(20)}

    def paced(way, folder):
        with lines[folder].serving(1):
            pass

    def local_share():
        local, shared = (optimizer.placement[str(path)] for path in paths)
        return local / (local + shared)

    def shares():
        """After each of a few steps, since a busy machine spoils some steps' rates."""
        for step in itertools.islice(steps, 10):
            train(optimizer, params, [step])
            yield local_share()

    disks.before, steps = paced, itertools.count()
    assert any(0.67 < share < 0.9 for share in shares())
    lines["local"], lines["shared"] = lines["shared"], lines["local"]
    assert any(0.1 < share < 0.33 for share in shares())
    assert_same(params, expected(torch.bfloat16, next(steps), SHAPES))


def test_what_one_path_refuses_goes_to_the_other_with_a_line(
    params, optimizer, paths, disks, capfd
):
    train(optimizer, params, 1)
    disks.fail("write", ["local"], errno.EIO)
    assert_same(train(optimizer, params, [1, 2]), expected(torch.bfloat16, shapes=SHAPES))
    assert optimizer.placement[str(paths[0])] == 0
    assert capfd.readouterr().err.count(f"{paths[0]}: Input/output error; the optimizer's") == 1
    disks.before = lambda *_: None
    wait_for(lambda: train(optimizer, params, 8) and optimizer.placement[str(paths[0])], "its use")


def overwrite(paths):
    for file in open_in(*paths):
        size_bytes = file.stat().st_size
        with file.open("r+b") as opened:
            opened.write(bytes(size_bytes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda d, _: d.fail("read", ["local", "shared"], errno.ESTALE, 5), "Stale file handle"),
        (lambda d, _: d.fail("write", ["local", "shared"], errno.EDQUOT, 5), "local: Disk quota"),
        (lambda _, paths: overwrite(paths), "other bytes than were written"),
        (lambda _, paths: [os.truncate(f, 0) for f in open_in(*paths)], "back from"),
    ],
)
def test_half_a_step_is_never_stepped_on_or_saved_and_a_restore_mends_it(
    params, optimizer, paths, disks, folder, damage, cause
):
    state = {"params": params, "optimizer": optimizer}
    with moorage.Checkpointer(folder) as ckpt:
        train(optimizer, params, 2)
        ckpt.save(2, state).wait("durable")
        shown = optimizer.state_dict()
        damage(disks, paths)
        with pytest.raises(OffloadError, match=f"a step stopped half-way .*{cause}.*; restore"):
            train(optimizer, params, [2])
        disks.before = lambda *_: None
        for use in (optimizer.step, optimizer.state_dict, shown["state"][0]["master"].sum):
            with pytest.raises(OffloadError, match=cause):
                use()
        with pytest.raises(moorage.CheckpointError, match="stopped half-way"):
            ckpt.save(3, state)
        with pytest.raises(OffloadError, match="stopped half-way"):
            optimizer.load_state_dict(shown)
        with pytest.raises(OffloadError, match="stopped half-way"):
            optimizer.step()
        assert ckpt.restore(state) == 2
    assert_same(train(optimizer, params, [2]), expected(torch.bfloat16, shapes=SHAPES))


def signal_during_a_step(disks, number):
    first = threading.Lock()
    main = threading.main_thread().ident
    disks.before = lambda *_: first.acquire(blocking=False) and signal.pthread_kill(main, number)


def test_an_interruption_comes_after_the_step_is_whole(params, optimizer, disks, request):
    # A shell starts its background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    train(optimizer, params, 1)
    signal_during_a_step(disks, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(optimizer, params, [1])
    assert_same(params, expected(torch.bfloat16, 2, SHAPES))
    assert_same(train(optimizer, params, [2]), expected(torch.bfloat16, shapes=SHAPES))


@contextlib.contextmanager
def hanging_until_interrupted_twice(disks, way):
    """The first such transfer hangs for as long as the block lasts."""
    released, main = threading.Event(), threading.main_thread().ident
    first, handled = threading.Lock(), threading.Semaphore(0)

    def interrupt(*_):
        handled.release()
        raise KeyboardInterrupt

    def is_waiting():
        frames = traceback.walk_stack(sys._current_frames()[main])
        return [frame.f_code.co_name for frame, _ in frames][:4] == ["wait"] * 3 + ["_wait"]

    def hang(asked, _):
        if asked == way and first.acquire(blocking=False):
            for _ in range(2):
                wait_for(is_waiting, "the job to wait")
                signal.pthread_kill(main, signal.SIGUSR1)
                handled.acquire()
            released.wait()

    disks.before, before = hang, signal.signal(signal.SIGUSR1, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)
        released.set()


def test_a_second_interruption_gives_up_a_step_that_hangs(params, optimizer, disks):
    train(optimizer, params, 1)
    with hanging_until_interrupted_twice(disks, "write"):
        with pytest.raises(KeyboardInterrupt):
            train(optimizer, params, [1])
        with pytest.raises(OffloadError, match="interrupted twice"):
            optimizer.step()


def test_a_read_that_is_given_up_keeps_its_slot_until_it_lands(params, optimizer, disks):
    train(optimizer, params, 1)
    with hanging_until_interrupted_twice(disks, "read"):
        with pytest.raises(KeyboardInterrupt):
            optimizer.state[params[0]]["master"].sum()
        assert optimizer._tenancy.store._cache._free.empty()
    assert_same(train(optimizer, params, [1, 2]), expected(torch.bfloat16, shapes=SHAPES))


def test_the_only_path_is_tried_again_after_it_has_refused_a_write(params, paths, disks):
    optimizer = OffloadedAdamW(params, paths=paths[0], host_cache="768K")
    train(optimizer, params, 1)
    disks.fail("write", ["local"], errno.EIO)
    with pytest.raises(OffloadError, match=r"no path takes .*local: Input/output error"):
        optimizer.state[params[0]]["master"].clone()
    once = threading.Lock()
    disks.before = lambda *_, fail=disks.before: once.acquire(blocking=False) and fail(*_)
    assert_same(train(optimizer, params, [1, 2]), expected(torch.bfloat16, shapes=SHAPES))
    assert once.locked()


def test_after_a_refusal_for_room_the_state_can_be_saved_and_trained_on(
    params, optimizer, folder, monkeypatch
):
    def refuse(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    train(optimizer, params, 2)
    optimizer.add_param_group({"params": (more := parameters(torch.bfloat16, [1 << 20]))})
    monkeypatch.setattr(scratch, "allocate", refuse)
    with pytest.raises(OffloadError, match=r"no room for .*Disk quota exceeded after"):
        train(optimizer, params + more, [2])
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.save(2, {"optimizer": optimizer})
    assert list(moorage.load(folder)["optimizer"]["state"]) == [0]
    more[0].grad = None
    assert_same(train(optimizer, params, [2]), expected(torch.bfloat16, shapes=SHAPES))


def test_a_signal_handler_that_saves_sees_a_whole_step(params, optimizer, disks):
    train(optimizer, params, 1)
    seen = []

    def save(*_):
        seen.append(float(optimizer.state_dict()["state"][0]["step"]))
        seen.append(params[0].clone())

    signal_during_a_step(disks, signal.SIGUSR1)
    before = signal.signal(signal.SIGUSR1, save)
    try:
        train(optimizer, params, [1])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen[0] == 2
    assert_same(seen[1:], params)


def test_files_have_no_names_bypass_the_page_cache_and_go_at_close(params, optimizer, paths):
    train(optimizer, params, 1)
    for path in paths:
        (file,) = open_in(path)
        flags = Path(f"/proc/self/fdinfo/{file.name}").read_text().split()[3]
        assert int(flags, 8) & os.O_DIRECT
        assert not list(path.iterdir())
    optimizer.close()
    assert not open_in(*paths)
    with pytest.raises(OffloadError, match="closed"):
        optimizer.step()


def test_really_full_disks_refuse_the_step_whole_and_a_killed_job_leaves_nothing(tmp_path, start):
    mount = (
        'for d in a b; do mkdir "$0/$d"; mount -t tmpfs -o size=1m tmpfs "$0/$d"; done; exec "$@"'
    )
    as_root = ["--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *as_root, "--mount"]
    require(subprocess.run([*unshare, "true"], check=False).returncode == 0, "a mount namespace")
    job = start(
        """
        import shutil, subprocess, torch
        from moorage.offload import OffloadedAdamW, OffloadError
        paths = [f"{folder}/a", f"{folder}/b"]
        used = lambda: sum(shutil.disk_usage(path).used for path in paths)
        if trainer := os.fork():
            os.waitpid(trainer, 0)
            tell("left", used())
            sys.exit()
        ours, theirs = (torch.nn.Parameter(torch.ones(1 << 19)) for _ in range(2))
        ours.grad = theirs.grad = torch.randn(1 << 19)
        optimizer = OffloadedAdamW([ours], paths=paths, host_cache="1M")
        try:
            optimizer.step()
        except OffloadError as error:
            tell("refused", error)
        tell("untouched", bool((ours == 1).all()), used() <= 1 << 20)
        subprocess.run(["mount", "-o", "remount,size=8m", paths[1]], check=True)
        reference = torch.optim.AdamW([theirs], fused=True)
        for _ in range(3):
            optimizer.step(), reference.step()
        tell("equal", torch.equal(ours, theirs), used() >= 3 << 20)
        # A worker, as a DataLoader's, that outlives the job.
        ready, has_run = os.pipe()
        grandparent = os.pidfd_open(os.getppid())
        if not os.fork():
            try:
                optimizer.step()
            except OffloadError as error:
                tell("worker", error)
            os.write(has_run, b".")
            __import__("select").select([grandparent], [], [])
            os._exit(0)
        os.read(ready, 1)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        tmp_path,
        wrapper=[*unshare, "sh", "-ec", mount, tmp_path],
    ).finish()
    (refusal,) = job.told("refused")
    assert refusal.startswith("no room for 4.1 MiB of the optimizer's state")
    assert all(f"{tmp_path}/{name}: No space left on device after" in refusal for name in "ab")
    assert job.told("untouched") == job.told("equal") == ["True True"]
    assert job.told("worker") == ["an offloaded optimizer belongs to the process that made it"]
    assert job.told("left") == ["0"]
