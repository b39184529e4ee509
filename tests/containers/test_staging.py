"""The node daemon's cache of images, under real jobs."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess

import pytest

from tests.cluster import as_user
from tests.support import wait_for

WHERE = ["sh", "-c", "echo $SINGULARITY_CONTAINER"]


def cache_of(cluster, node="n1"):
    return cluster.sandbox.layout.path("spool", node, "images")


def staged(cluster, node="n1"):
    return {path.name for path in cache_of(cluster, node).glob("*.sif")}


def name_of(image):
    return hashlib.sha256(image.read_bytes()).hexdigest() + ".sif"


def stagings(cluster, node="n1"):
    lines = cluster.daemon_log(f"node.{node}").splitlines()
    return [json.loads(line) for line in lines if '"stage-image"' in line]


def wait_until_durable(cluster, image, node="n1"):
    index = cache_of(cluster, node) / "index.json"
    wait_for(lambda: name_of(image).removesuffix(".sif") in index.read_text(), "the index")


def variant(image, path, tail):
    """The same file system under another digest."""
    path.write_bytes(image.read_bytes() + tail)
    path.chmod(0o644)
    return path


def runs_from(cluster, image, **options):
    return cluster.out("srun", "-wn1", f"--sif={image}", *WHERE, **options)


def test_a4_many_nodes_start_one_image_at_once_with_one_copy_each(start_cluster, image):
    cluster = start_cluster(6)
    shared = cluster.work / "shared"
    shared.mkdir()
    original = variant(image, shared / "a.sif", b"")
    steps = f"srun --overlap -n12 --sif={original} sh -c 'echo $SINGULARITY_CONTAINER' &"
    # With a lock on the shared file or its folder, every node would wait for this one.
    with contextlib.ExitStack() as held:
        for path in (original, shared):
            held.callback(os.close, fd := os.open(path, os.O_RDONLY))
            fcntl.flock(fd, fcntl.LOCK_EX)
        job = cluster.sbatch(f"{steps} {steps} wait", "-N6").wait("COMPLETED")

    nodes = cluster.sandbox.layout.nodes
    assert sorted(job.log.split()) == sorted(
        4 * [str(cache_of(cluster, n) / name_of(image)) for n in nodes]
    )
    for node in nodes:
        wait_until_durable(cluster, image, node)
        assert {path.name for path in cache_of(cluster, node).iterdir()} == {
            name_of(image),
            "index.json",
        }
        assert [line["copied"] for line in stagings(cluster, node)] == [True]
    assert list(shared.iterdir()) == [original]


@pytest.mark.one_release
def test_copy_is_shared_only_with_users_who_can_read_the_same_bytes(
    start_cluster, image, public_python
):
    cluster = start_cluster(1, python=public_python)
    private = variant(image, cluster.work / "private.sif", b"secret")
    shutil.chown(private, "daemon")
    private.chmod(0o600)
    runs_from(cluster, private, user="daemon")
    assert staged(cluster) == {name_of(private)}
    copy = str(cache_of(cluster) / name_of(private))

    def can_read(user):
        return subprocess.run(["test", "-r", copy], **as_user(user)).returncode == 0

    ask = (
        "import os, socket, sys; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET);"
        "s.connect(sys.argv[1]); f = os.stat(sys.argv[2]);"
        "s.send(f'1 {f.st_size} {f.st_mtime_ns} {sys.argv[2]}'.encode());"
        "print(b''.join(iter(lambda: s.recv(4096), b'')).decode().strip('.'))"
    )
    argv = [
        public_python,
        "-c",
        ask,
        cluster.sandbox.layout.path("run", "n1", "images.sock"),
        private,
    ]
    assert (cluster.out(*argv, user="daemon"), cluster.out(*argv, user="mail")) == (copy, "")
    assert stagings(cluster)[-1]["error"] == "Permission denied"
    assert (can_read("daemon"), can_read("mail")) == (True, False)

    runs_from(cluster, variant(image, cluster.work / "own.sif", b"secret"), user="mail")
    assert (can_read("daemon"), can_read("mail"), can_read("nobody")) == (True, True, False)
    assert stagings(cluster)[-1]["copied"] is False
    assert subprocess.run(["test", "-w", copy], **as_user("daemon")).returncode != 0


@pytest.mark.one_release
def test_rebuilt_image_is_staged_afresh_and_a_restart_keeps_the_cache(start_cluster, image):
    cluster = start_cluster(1)
    path = variant(image, cluster.work / "a.sif", b"1")
    first, before = runs_from(cluster, path), path.stat()
    variant(image, path, b"2")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    second = runs_from(cluster, path)
    assert (second != first, second.endswith(name_of(path))) == (True, True)

    wait_until_durable(cluster, path)
    (cache_of(cluster) / "draft-left").touch()
    cluster.restart("node.n1")
    wait_for(lambda: runs_from(cluster, path) == second, "the daemon")
    assert (len(stagings(cluster)), (cache_of(cluster) / "draft-left").exists()) == (2, False)

    os.unlink(second)
    assert runs_from(cluster, path) == second


@pytest.mark.lasts(20)
@pytest.mark.one_release
def test_cache_stays_within_its_bound_and_keeps_what_runs(start_cluster, image):
    room = f"{5 * image.stat().st_size // 2048}K"
    cluster = start_cluster(
        1,
        site={"containers": {"cache": room}},
        slurm_conf={"PartitionName=main": "Nodes=ALL Default=YES"},
    )
    a, b, c = (variant(image, cluster.work / f"{name}.sif", name.encode()) for name in "abc")
    wait = "sh -c 'echo up; until [ -e stop ]; do sleep 0.1; done'"
    older, newer = (cluster.sbatch(f"srun --sif={path} {wait}").wait_log("up") for path in (a, b))

    assert runs_from(cluster, c) == str(c)
    assert "no room" in stagings(cluster)[-1]["error"]
    newer.finish()
    wait_for(lambda: runs_from(cluster, c) != str(c), "room")
    assert staged(cluster) == {name_of(a), name_of(c)}
    older.finish()


@pytest.mark.one_release
def test_image_runs_where_it_lies_when_staging_cannot_help(start_cluster, image):
    cluster = start_cluster(1)
    cache_of(cluster).mkdir(0o755)
    for name in ("draft-paper", "thesis"):
        (cache_of(cluster) / name).touch()
    assert runs_from(cluster, image) == str(image)
    assert "holds other files, such as 'thesis'" in stagings(cluster)[-1]["error"]
    assert (cache_of(cluster) / "draft-paper").exists()
    assert cache_of(cluster).stat().st_mode & 0o777 == 0o755

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect(str(cluster.sandbox.layout.path("run", "n1", "images.sock")))
        client.send(b"1 2 3 relative\0")
        assert b"not a request" in client.recv(4096)

    os.kill(cluster.sandbox.pid("node.n1"), signal.SIGSTOP)
    assert runs_from(cluster, image) == str(image)
    cluster.sandbox.kill("node.n1")
    assert runs_from(cluster, image) == str(image)


@pytest.mark.one_release
def test_observing_site_copies_nothing(start_cluster, image):
    cluster = start_cluster(1, site={"containers": {"staging": "observe"}})

    assert runs_from(cluster, image) == str(image)
    assert [(each["outcome"], each["bytes"]) for each in stagings(cluster)] == [
        ("observed", image.stat().st_size)
    ]
    assert staged(cluster) == set()


@pytest.mark.parametrize("flag_on", ["sbatch", "srun"])
def test_urgent_jobs_image_is_staged_while_its_victims_save(cluster, image, flag_on):
    victim = cluster.counter("-N2")
    victim.touch("hang")
    name = "a b=1,é.sif" if flag_on == "sbatch" else "a.sif"
    variant(image, cluster.work / name, b"")
    folder = cluster.new_folder()
    flags = [f"--sif=../{name}", "--wrap=cat /marker"]
    if flag_on == "srun":
        flags = [f"--wrap=srun -N1 --sif=../{name} cat /marker"]
    urgent = cluster.out("sbatch", "--parsable", "--urgent=5m", "-N2", "-oout", *flags, cwd=folder)

    victim.wait_log("hanging")
    wait_for(lambda: stagings(cluster, "n1") and stagings(cluster, "n2"), "the image")
    assert staged(cluster, "n1") == staged(cluster, "n2") == {name_of(image)}
    assert (victim.state, stagings(cluster)[0]["job"]) == ("RUNNING", urgent)
    victim.remove("hang")
    wait_for(lambda: (folder / "out").exists() and "inside" in (folder / "out").read_text(), "it")
    assert len(stagings(cluster)) == 1
