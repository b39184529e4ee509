"""The units, as systemd reads them. docs/units.md says what ran under a live one."""

import re
import shutil
import subprocess
import sys

import pytest

from moorage.errors import MoorageError
from tests.install.hosts import ALL, CONFIG, NODE_UNIT, PLANNER_UNIT, todo
from tests.support import require

ODD = """
[planner]
state_dir = "/srv/my state"
[node]
run_dir = "/run/moorage/%n"
[containers]
cache_dir = "/scratch/images/%n"
runtime = "/usr/bin/env"
"""
IMAGE = '/srv/100% "new"/$run time.sif'
SHARING = """
[[gpu_model]]
type = "t4"
shards = 14
memory = "14G"
[gpus]
partitions = ["share"]
"""
ENFORCING = f'{SHARING}mode = "enforce"\n'
WITH_MPS = f'{ENFORCING}mps_dir = "/var/mps"\n'


def analyze(*arguments):
    require(shutil.which("systemd-analyze"), "systemd-analyze")
    argv = ["systemd-analyze", "--no-pager", *map(str, arguments)]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("config", "image"),
    [(None, None), (ODD, None), (ODD, IMAGE), (WITH_MPS, None), (ODD + WITH_MPS, IMAGE)],
)
def test_systemd_finds_no_fault(make_host, config, image):
    host = make_host({CONFIG: config})
    host.install(*ALL, image=image)
    said = analyze("verify", "--man=no", host.root / PLANNER_UNIT, host.root / NODE_UNIT)
    assert "moorage" not in said


@pytest.mark.parametrize(("unit", "most"), [(PLANNER_UNIT, 2.0), (NODE_UNIT, 4.0)])
def test_systemd_rates_the_exposure_low(host, unit, most):
    host.install(*ALL)
    said = analyze("security", "--offline=yes", host.root / unit)
    assert float(re.search(r"exposure level for \S+ ([\d.]+)", said)[1]) <= most


def test_folders_of_the_sites_choice_are_made_and_opened(make_host):
    host = make_host({CONFIG: ODD})
    host.install(*ALL)
    planner, node = host.read(PLANNER_UNIT), host.read(NODE_UNIT)
    assert 'ReadWritePaths="-/srv/my state"\n' in planner and "StateDirectory" not in planner
    assert 'sh "/srv/my state" slurm\n' in planner
    assert "ReadWritePaths=-/scratch/images\n" in node
    assert "RuntimeDirectory=moorage\n" in node and "RuntimeDirectoryPreserve=yes\n" in node


def test_sharing_opens_the_gpus_and_only_the_drivers_limits_open_more(host):
    def unit(config):
        host.write(CONFIG, config)
        host.install(*ALL)
        return set(host.read(NODE_UNIT).splitlines()), host.read(PLANNER_UNIT)

    (plain, planner), (watching, _), (limiting, same) = map(unit, ("", SHARING, ENFORCING))
    assert planner == same and "nvidia" not in str(plain)
    assert {line.partition("=")[0] for line in plain - watching} == {
        *("PrivateDevices", "After", "Wants")
    }
    assert {"DevicePolicy=closed", "DeviceAllow=char-nvidia* rw"} <= watching
    assert unit(f'{ENFORCING}means = ["allocator"]')[0] == watching
    bounds, protection = sorted(watching - limiting)
    assert protection == "ProtectControlGroups=yes"
    assert limiting - watching == {f"{bounds} CAP_SYS_ADMIN", "ReadWritePaths=/sys/fs/cgroup"}


def test_in_an_image_only_the_node_daemon_gets_the_driver(make_host):
    host = make_host({CONFIG: ODD + WITH_MPS})
    host.install(*ALL, image=IMAGE)
    units = host.read(NODE_UNIT) + host.read(PLANNER_UNIT)
    for word in (" --nv ", "CAP_SYS_ADMIN", "source=/sys/fs/cgroup,", "source=/var/mps,"):
        (line,) = (line for line in units.splitlines() if word in line)
        assert line.endswith("daemon node")
    assert "sh /var/mps root\n" in units


@pytest.mark.parametrize("image", [None, IMAGE])
def test_a_refresh_refuses_sharing_that_the_unit_denies_but_never_a_step_back(make_host, image):
    host = make_host({CONFIG: ODD})
    host.install("node", image=image)
    host.write(CONFIG, f'{ODD}{SHARING}mode = "off"')
    host.refresh()
    steps = [(SHARING, "access to the GPUs"), (ENFORCING, "the driver's limits")]
    for config, right in steps + [(WITH_MPS, "/var/mps")] * bool(image):
        host.write(CONFIG, ODD + config)
        with pytest.raises(MoorageError, match=f"{right}; run `moorage install`"):
            host.refresh()
        host.install()
        assert host.refresh().steps == []
    for config in (SHARING, ""):
        host.write(CONFIG, ODD + config)
        assert host.refresh().steps == []


def test_an_images_binds_follow_the_system_that_is_installed_into(make_host):
    conf = "SlurmctldHost=head\nInclude /srv/slurm/nodes.conf\n"
    bare = make_host()
    with_sssd = make_host({"etc/slurm/slurm.conf": conf, "var/lib/sss/pipes": ""})
    for host in (bare, with_sssd):
        host.install("controller", image=IMAGE)
    for bind in ("source=/srv/slurm,", "source=/var/lib/sss,"):
        assert (bind in bare.read(PLANNER_UNIT), bind in with_sssd.read(PLANNER_UNIT)) == (
            False,
            True,
        )


def test_an_image_is_remembered_and_needs_no_python_on_the_host(make_host):
    host = make_host({CONFIG: ODD})
    assert IMAGE in todo(host.install(*ALL, image=IMAGE))
    assert host.install().steps == []
    for unit in (PLANNER_UNIT, NODE_UNIT):
        assert '"/srv/100%% \\"new\\"/$$run time.sif"' in host.read(unit)
        assert sys.executable not in host.read(unit)
    host.install(image=None)
    assert f"ExecStart={sys.executable} -I -m moorage daemon node\n" in host.read(NODE_UNIT)


def test_a_sites_own_slurm_stays_on_the_path_through_a_packages_upgrade(host, monkeypatch):
    for release in ("23.11", "24.05"):
        host.write(f"{release}/scontrol", "")
        (host.root / release / "scontrol").chmod(0o755)
        monkeypatch.setenv("PATH", f"{host.root / release}:/usr/bin")
        host.install("controller")
        assert f"Environment=PATH={host.root / release}:" in host.read(PLANNER_UNIT)
        monkeypatch.setenv("PATH", "/usr/bin")
        assert host.install().steps == []
