import json
import re
import shutil

import pytest

from moorage.install import plugin
from tests.install.debian import run
from tests.support import ROOT, require

pytestmark = pytest.mark.timeout(1200)


@pytest.mark.thorough
def test_deb_installs_runs_upgrades_and_purges_in_a_clean_debian(system):
    before, release = system.files(), plugin.slurm_release()
    system.shell("! command -v cc && ! command -v sbatch && apt-get install -y ./moorage_*.deb")
    assert f"+slurm{release}" in system.shell("dpkg-query -W moorage")
    added = {line for line in system.files() - before if line.startswith("./")}
    assert not [line for line in added if not line.startswith("./usr/")]
    assert "./usr/share/man/man1/moorage.1.gz f 644 0:0 " in added
    assert not [line for line in added if re.search(r" [fd] \d*[2367]\d? ", line)]

    # Any user can run it: the simulator needs NumPy, and a checkpoint needs the flusher.
    system.shell("useradd -m alice")
    assert json.loads(system.shell("moorage simulate --json 2>/dev/null", "alice"))
    program = (
        "import moorage, numpy, scipy.optimize\n"
        "with moorage.Checkpointer('ckpt') as ckpt: ckpt.save(7, {'a': numpy.arange(3)})\n"
        "print(moorage.load('ckpt')['a'].sum())"
    )
    assert system.shell(f'/usr/lib/moorage/venv/bin/python -c "{program}"', "alice") == "3\n"
    refused = system.shell("moorage install --role login || echo $?", "alice")
    assert refused.endswith("Permission denied; run it as root\n1\n")

    system.shell("moorage install --role controller --role node")
    carried = f"/usr/lib/moorage/venv/lib/moorage/slurm-{release}"
    system.shell(f"diff -r {carried} /usr/local/lib/moorage")
    system.shell("rm /usr/local/lib/moorage/moorage.so; echo '# ours' >>/etc/moorage/moorage.toml")
    system.shell(f"dpkg -i moorage_*.deb && diff -r {carried} /usr/local/lib/moorage")

    system.shell("apt-get remove -y moorage")
    assert system.shell("ls -A /etc/moorage; ! test -e /etc/slurm") == "moorage.toml\n"
    system.shell("apt-get purge -y moorage")
    accounts = re.compile(r"\./(home/alice|etc/(passwd|group|g?shadow|sub[ug]id|\.pwd\.lock))")
    assert [line for line in system.files() ^ before if not accounts.search(line)] == []


@pytest.mark.lasts(45)
@pytest.mark.thorough
def test_rpm_builds_and_names_its_slurm(tmp_path):
    require(shutil.which("rpmbuild") and shutil.which("sbatch"), "rpmbuild and Slurm")
    package = run(ROOT / "packaging" / "build", "rpm", tmp_path).splitlines()[-1]
    query = ("rpm", "--dbpath", tmp_path / "db", "--query", "--package", package)
    release = plugin.slurm_release()
    assert f"slurm{release}" in run(*query, "--queryformat", "%{RELEASE}")
    assert {
        "/usr/bin/moorage",
        "/usr/share/man/man1/moorage.1",
        "/usr/lib/moorage/after-upgrade",
        "/usr/lib/moorage/before-removal",
        f"/usr/lib/moorage/venv/lib/moorage/slurm-{release}/moorage.so",
        f"/usr/lib/moorage/venv/lib/moorage/slurm-{release}/moorage-sif",
    } <= set(run(*query, "--list").splitlines())
    assert "slurm" not in run(*query, "--requires")
    assert len(run(*query, "--provides").splitlines()) == 2
    shutil.rmtree(tmp_path)
