"""A save that cannot be written is reported, and costs neither the old checkpoint nor space."""

import os
import subprocess

import moorage
from tests.checkpoint.jobs import checkpoints, debris
from tests.support import require


def test_failed_flush_reaches_the_job_at_any_call_and_only_once(folder, start):
    job = start(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        def tick_until_told():
            while True:
                ckpt.tick(2, {})
                time.sleep(0.01)
        def save_again():
            save.settled.wait()
            ckpt.save(3, {})
        large = {"x": np.ones(300_000)}
        with moorage.Checkpointer(folder, keep=1) as ckpt:
            ckpt.save(1, {"a": 1})
            for call in (tick_until_told, save_again, lambda: save.wait("durable")):
                try:
                    save = ckpt.save(2, large)
                    call()
                except moorage.CheckpointError as error:
                    tell("failed", error)
            ckpt.save(4, large)
        """,
        folder,
    ).finish(status=1)
    assert (
        job.told("failed") == [f"step 2 was not saved in {folder}: [Errno 27] File too large"] * 3
    )
    assert "CheckpointError: step 4 was not saved" in job.errors
    assert moorage.load(folder) == {"a": 1}
    assert len(checkpoints(folder)) == 1
    assert not debris(folder)
    assert len(list(folder.glob(".moorage/*/*"))) <= 2


def test_on_a_really_full_disk_the_old_checkpoint_restores_and_saving_resumes(folder, start):
    folder.mkdir()
    mount = 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"'
    as_root = ["--map-root-user"] if os.geteuid() else []
    wrapper = ["unshare", *as_root, "--mount", "sh", "-c", mount, folder]
    can_mount = subprocess.run([*wrapper, "true"], capture_output=True, check=False).returncode == 0
    require(can_mount, "a private mount namespace")
    job = start(
        """
        def attempt(step, size):
            try:
                ckpt.save(step, {"x": np.full(size, step)}).wait("durable")
                tell("saved", step)
            except moorage.CheckpointError as error:
                tell("failed", step, "No space left" in str(error))
        with moorage.Checkpointer(folder, keep=1) as ckpt:
            for step, size in enumerate([80_000, 80_000, 80_000, 30_000], 1):
                attempt(step, size)
        with open(f"{folder}/filler", "wb", buffering=0) as filler:
            filler.write(bytes(1 << 20))
        with moorage.Checkpointer(folder, keep=1) as ckpt:
            tell("restored", ckpt.restore({"x": np.zeros(30_000, int)}))
            attempt(5, 10)
            os.unlink(f"{folder}/filler")
            attempt(6, 10)
        """,
        folder,
        wrapper=wrapper,
    ).finish()
    assert job.lines == [
        "saved 1",
        "failed 2 True",
        "failed 3 True",
        "saved 4",
        "restored 4",
        "failed 5 True",
        "saved 6",
    ]
