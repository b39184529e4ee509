"""Lazy capture: a checkpoint holds the state as it was at the call, whatever the job does next."""

import copy
import gc
import pickle
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import _global_optimizer_pre_hooks

import moorage
from moorage import CheckpointError
from moorage.checkpoint.capture import fence, mover, run
from tests.checkpoint.jobs import checkpoints
from tests.checkpoint.states import bits
from tests.support import wait_for


class Gate:
    """Holds the background copy back until something waits for it: the worst case for a job."""

    def __init__(self, monkeypatch):
        self.opened = threading.Event()
        finish, pass_fence = run.Capture._finish, run.Capture.pass_fence
        close = moorage.Checkpointer._close

        def finish_late(capture):
            if threading.current_thread() is not threading.main_thread():
                assert self.opened.wait(60)
            finish(capture)

        def open_and_pass(capture):
            if not capture._is_copied.is_set():
                self.opened.set()
            pass_fence(capture)

        def open_and_close(ckpt, *, finished):
            self.opened.set()
            close(ckpt, finished=finished)

        monkeypatch.setattr(moorage.Checkpointer, "_close", open_and_close)
        monkeypatch.setattr(run.Capture, "_finish", finish_late)
        monkeypatch.setattr(run.Capture, "pass_fence", open_and_pass)

    @property
    def is_shut(self):
        return not self.opened.is_set()


@pytest.fixture
def gate(monkeypatch):
    return Gate(monkeypatch)


class Training:
    def __init__(self, model=None, optimizer=torch.optim.AdamW, **options):
        torch.manual_seed(0)
        self.model = model or nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
        self.optimizer = optimizer(self.model.parameters(), lr=0.1, **options)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.batch = torch.randn(16, 4)

    def backward(self):
        self.optimizer.zero_grad()
        (loss := self.model(self.batch).square().mean()).backward()
        return loss

    def step(self, times=1):
        for _ in range(times):
            self.backward()
            self.optimizer.step()
        return self

    def now(self):
        return bits({name: part.state_dict() for name, part in self.state.items()})


def save_and_go_on(folder, job, go_on, steps=2, **options):
    """Whether the checkpoint is the state at the call, which `go_on` must have changed."""
    with moorage.Checkpointer(folder, **options) as ckpt:
        job.step(steps)
        before = job.now()
        ckpt.save(2, job.state)
        go_on(ckpt)
        assert job.now() != before
    return bits(moorage.load(folder)) == before


OPTIMIZERS = {
    "AdamW": {},
    "fused": {"fused": True},
    "foreach": {"foreach": True, "amsgrad": True},
    "SGD": {"optimizer": torch.optim.SGD, "momentum": 0.9},
    "Adafactor": {"optimizer": torch.optim.Adafactor},
}


@pytest.mark.parametrize("options", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_forward_and_backward_run_during_the_copy_and_the_update_waits(folder, gate, options):
    job = Training(**options)

    def go_on(_):
        job.backward()
        assert gate.is_shut
        job.optimizer.step()
        assert not gate.is_shut

    assert save_and_go_on(folder, job, go_on)


def test_without_the_fence_the_checkpoint_is_torn(folder, gate, monkeypatch):
    monkeypatch.setattr(fence, "hold", lambda *_: None)
    job = Training(fused=True)
    del job.state["optimizer"]  # Its step counts are all that the version counters would show.
    assert not save_and_go_on(folder, job, lambda _: job.step())


@pytest.mark.parametrize("pool", ["8M", "64K"])
def test_training_steps_on_while_the_writer_is_stalled(folder, new_daemon, monkeypatch, gate, pool):
    daemon = new_daemon(trap=("stall", "pwrite:"))
    monkeypatch.setenv("MOORAGE_SOCKET", daemon.path)
    job = Training(nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 1)), fused=True)

    def go_on(_):
        if pool == "64K":  # The state does not fit, so the first update has to wait for the disk.
            threading.Timer(0.3, daemon.end_stall).start()
        job.step(5)
        assert pool == "64K" or not checkpoints(folder)
        daemon.end_stall()

    assert save_and_go_on(folder, job, go_on, pool=pool)


def test_closure_runs_during_the_copy(folder, gate):
    job = Training()

    def closure():
        loss = job.backward()
        assert gate.is_shut
        return loss

    assert save_and_go_on(folder, job, lambda _: job.optimizer.step(closure))


def test_optimizer_that_writes_between_its_closures_is_fenced_first(folder, gate):
    job = Training(optimizer=torch.optim.LBFGS, max_iter=2)
    job.step = lambda times=1: [job.optimizer.step(job.backward) for _ in range(times)]
    assert save_and_go_on(folder, job, lambda _: job.step())


def test_optimizer_that_is_not_in_the_state_is_fenced_too(folder, gate):
    job = Training(fused=True)
    del job.state["optimizer"]

    def go_on(_):
        assert gate.is_shut
        job.step()

    assert save_and_go_on(folder, job, go_on)


def test_what_no_optimizer_owns_is_frozen_at_the_call(folder, gate):
    job = Training()
    job.state["average"] = average = copy.deepcopy(job.model)

    def go_on(_):
        job.backward()  # Batch-norm statistics.
        average[0].weight.data.add_(1)
        average[0].bias.detach().numpy()[:] = 7
        job.optimizer.param_groups[0]["lr"] = 5.0
        assert gate.is_shut

    assert save_and_go_on(folder, job, go_on)


def test_much_that_cannot_wait_is_copied_at_the_call_and_the_rest_later(folder, gate):
    job = Training(nn.Sequential(nn.Linear(4, 9000), nn.Linear(9000, 1)))
    job.state["frozen"] = frozen = nn.Linear(300, 300)

    def go_on(_):
        frozen.weight.data.add_(1)
        assert gate.is_shut
        job.step()

    assert save_and_go_on(folder, job, go_on, pool="128K")


def test_optimizers_dicts_may_be_rebound_during_the_copy(folder, gate):
    job = Training()

    def go_on(_):
        for state in job.optimizer.state.values():
            state["exp_avg"] = torch.zeros_like(state["exp_avg"])
        job.model[0].weight.data = torch.zeros(64, 4)
        assert gate.is_shut

    assert save_and_go_on(folder, job, go_on)


def test_embedding_that_renorms_in_forward_is_not_deferred(folder, gate):
    job = Training(nn.Sequential(nn.Embedding(10, 8, max_norm=0.1), nn.Linear(8, 1)))
    job.batch = torch.arange(10)

    def go_on(_):
        job.backward()
        assert gate.is_shut

    assert save_and_go_on(folder, job, go_on)


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_parameter_that_is_clamped_between_steps_is_not_deferred(folder, gate, steps):
    job = Training()

    @torch.no_grad()
    def clamp(*_):
        job.model[0].weight.mul_(0.5)

    job.model.register_forward_pre_hook(clamp)
    assert save_and_go_on(folder, job, lambda _: job.step(), steps)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_step_that_the_scaler_skips_leaves_the_fence_up(folder, gate, options):
    job = Training(**options)
    scaler = torch.amp.GradScaler("cpu")

    def go_on(ckpt):
        for factor in (float("inf"), 1.0):
            job.optimizer.zero_grad()
            scaler.scale(job.model(job.batch).mean() * factor).backward()
            scaler.step(job.optimizer)
            scaler.update()
            # A fused optimizer is stepped anyway, and told to change nothing.
            assert gate.is_shut == (factor != 1.0 and not options)

    assert save_and_go_on(folder, job, go_on)


def test_load_state_dict_waits_for_the_copy(folder, gate):
    job, other = Training(), Training().step(5)
    assert save_and_go_on(
        folder, job, lambda _: job.model.load_state_dict(other.model.state_dict())
    )


def test_load_state_dict_of_a_part_of_the_model_waits_too(folder, gate):
    job, other = Training(), Training().step(5).model[0].state_dict()
    assert save_and_go_on(folder, job, lambda _: job.model[0].load_state_dict(other))


def test_model_that_is_pickled_during_a_copy_needs_no_moorage(folder):
    job = Training().step()
    with moorage.Checkpointer(folder) as ckpt:
        ckpt.save(1, job.state)
        pickled = pickle.dumps(job.model)
    assert b"moorage" not in pickled
    pickle.loads(pickled).load_state_dict(job.model.state_dict())
    assert not job.model[0]._load_state_dict_pre_hooks


@pytest.mark.parametrize("requires_grad", [False, True])
def test_target_network_that_the_optimizer_holds_but_never_updates_is_not_deferred(
    folder, gate, requires_grad
):
    model = nn.Linear(4, 4)
    model.target = nn.Parameter(torch.ones(4), requires_grad)
    job = Training(model)

    def go_on(_):
        model.target.data.mul_(0.9)
        assert gate.is_shut

    assert save_and_go_on(folder, job, go_on)


def test_step_that_was_recorded_in_a_cuda_graph_is_not_waited_for(folder, gate, monkeypatch):
    runtime = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    monkeypatch.setattr(fence, "sys", SimpleNamespace(modules=dict(sys.modules)))
    fence.sys.modules["torch"] = SimpleNamespace(**vars(torch) | {"cuda": runtime})
    job = Training(optimizer=torch.optim.SGD)
    assert save_and_go_on(folder, job, lambda _: unseen_write(job, "data"))


def test_write_that_is_still_running_when_the_copy_ends_fails_the_save(folder, monkeypatch):
    job = Training(nn.Linear(4, 2_000_000), optimizer=torch.optim.SGD)
    job.batch = job.batch[:1]
    weights, copy = job.model.weight.detach().numpy(), run.Capture._copy

    def copy_once_the_write_has_begun(capture, parts, chunks):
        copy(capture, parts, chunks)
        while chunks and weights[0, 0] < 50:
            time.sleep(0.001)

    with moorage.Checkpointer(folder) as ckpt:
        job.step(2)
        monkeypatch.setattr(run.Capture, "_copy", copy_once_the_write_has_begun)
        save = ckpt.save(1, job.state)
        nn.init.uniform_(job.model.weight, 99, 100)
        with pytest.raises(CheckpointError, match="model/weight changed during the copy"):
            save.wait()


def test_periodic_save_that_is_torn_is_given_up_and_the_job_goes_on(folder, gate, capfd):
    job = Training().step()
    with moorage.Checkpointer(folder, every=0) as ckpt, torch.no_grad():
        ckpt.tick(1, job.state)
        job.model[0].weight.add_(1)
        ckpt.fence()
        wait_for(lambda: ckpt.tick(2, job.state) or checkpoints(folder), "the next save")
    assert "gave up the periodic save of step 1: model/0.weight changed" in capfd.readouterr().err
    assert bits(moorage.load(folder)) == job.now()


def test_audit_names_weights_that_are_swapped_out_to_validate(folder):
    job = Training()
    with moorage.Checkpointer(folder, lazy="audit") as ckpt:
        ckpt.save(2, job.step(2).state)
        unseen_write(job, "data")
        with pytest.raises(CheckpointError, match=r"audit: model/0\.weight changed"):
            job.model(job.batch)


def test_compiled_step_waits_for_the_copy(folder, gate):
    job = Training()
    update = torch.compile(job.optimizer.step, backend="eager")
    job.step = lambda times=1: [(job.backward(), update()) for _ in range(times)]
    assert save_and_go_on(folder, job, lambda _: job.step())


def test_write_that_torch_counts_fails_the_save_and_is_not_deferred_again(folder, gate):
    job = Training().step()
    with moorage.Checkpointer(folder) as ckpt, torch.no_grad():
        save = ckpt.save(1, job.state)
        job.model[0].weight.add_(1)
        with pytest.raises(CheckpointError, match=r"model/0\.weight changed during the copy"):
            save.wait()
        gate.opened.clear()
        before = job.now()
        ckpt.save(2, job.state)
        job.model[0].weight.add_(1)
    assert len(checkpoints(folder)) == 1
    assert bits(moorage.load(folder)) == before


def unseen_write(job, how):
    weight = job.model[0].weight
    if how == "data":
        weight.data.add_(1)
    else:
        weight.detach().numpy()[:] += 1


@pytest.mark.parametrize("how", ["data", "numpy"])
class TestWriteThatNoHookSees:
    def test_tears_a_lazy_save(self, folder, gate, how):
        job = Training()
        assert not save_and_go_on(folder, job, lambda _: unseen_write(job, how))

    def test_is_safe_after_the_public_fence(self, folder, gate, how):
        job = Training()
        assert save_and_go_on(folder, job, lambda ckpt: (ckpt.fence(), unseen_write(job, how)))

    def test_is_safe_in_eager_mode(self, folder, gate, how):
        job = Training()
        assert save_and_go_on(folder, job, lambda _: unseen_write(job, how), lazy=False)

    def test_is_named_by_the_audit_whose_checkpoint_is_whole(self, folder, how):
        job = Training()

        def go_on(_):
            unseen_write(job, how)
            with pytest.raises(CheckpointError, match=r"audit: model/0\.weight changed"):
                job.step()

        assert save_and_go_on(folder, job, go_on, lazy="audit")


def test_audit_passes_an_ordinary_loop(folder):
    job = Training(fused=True)
    assert save_and_go_on(folder, job, lambda _: job.step(3), lazy="audit")


def test_save_from_inside_a_step_defers_nothing_of_that_optimizer(folder, gate):
    job = Training(fused=True).step()
    seen = []
    with moorage.Checkpointer(folder) as ckpt:

        def save_now(*_):
            seen.append(job.now())
            ckpt.save(1, job.state)

        job.optimizer.register_step_pre_hook(save_now)
        job.step()
    assert [bits(moorage.load(folder))] == seen != [job.now()]


def test_closed_checkpointer_leaves_no_hook_and_keeps_no_tensor(folder):
    job = Training().step()
    with moorage.Checkpointer(folder) as ckpt:
        save = ckpt.save(1, job.state)
        storage = StorageWeakRef(job.model[0].weight.untyped_storage())
        save.wait()
        assert _global_optimizer_pre_hooks
        del job
        wait_for(lambda: (gc.collect(), storage.expired())[1], "the weights to be freed")
    assert not _global_optimizer_pre_hooks


def test_copy_needs_the_interpreter_rarely_while_the_job_is_busy_in_python(folder, monkeypatch):
    calls, readv, pwritev = [], mover._readv, mover._pwritev
    monkeypatch.setattr(mover, "_pwritev", lambda *given: calls.append(1) or pwritev(*given))
    monkeypatch.setattr(mover, "_readv", lambda *given: calls.append(1) or readv(*given))
    job = Training(nn.Sequential(*(nn.Linear(4, 4) for _ in range(300))))
    assert save_and_go_on(folder, job, lambda _: job.step())
    assert 0 < len(calls) < 10


def test_copy_works_where_the_kernel_forbids_gathering(folder, monkeypatch):
    for call in ("_readv", "_pwritev"):
        monkeypatch.setattr(mover, call, lambda *_: -1)
    job = Training()
    assert save_and_go_on(folder, job, lambda _: job.step())


def test_sharded_tensors_are_deferred_and_fenced(folder, tmp_path, start):
    source = """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from tests.checkpoint.test_lazy import Gate, Training, pytest
        rank = int(sys.argv[3])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        def training():
            torch.manual_seed(0)
            return Training(fully_shard(torch.nn.Linear(4, 64)), fused=True)
        def shards(job):
            moments = [state["exp_avg"] for state in job.optimizer.state.values()]
            return [each.to_local().tolist() for each in [*job.model.parameters(), *moments]]
        gate, job, fresh = Gate(pytest.MonkeyPatch()), training(), training()
        with moorage.Checkpointer(folder) as ckpt:
            before = shards(job.step(2))
            ckpt.save(2, job.state)
            job.backward()
            tell("deferred", gate.is_shut)
            job.optimizer.step()
            ckpt.restore(fresh.state)
        tell("whole", shards(fresh) == before != shards(job))
    """
    env = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    jobs = [start(source, folder, tmp_path / "store", rank, env=env) for rank in range(2)]
    assert [job.finish().lines for job in jobs] == [["deferred True", "whole True"]] * 2
