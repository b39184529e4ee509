import fcntl
import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest

from moorage import config
from moorage.errors import BadInputError, MoorageError
from moorage.install import plugin
from tests.install.hosts import (
    ALL,
    CONFIG,
    DROP_IN,
    LUA_LINE,
    NODE_UNIT,
    PLANNER_UNIT,
    PLUGIN,
    RECORD,
    SCRIPT,
    SITE,
    SITE_SCRIPT,
    SLURM_CONF,
    TABLE,
    actions,
    snapshot,
    todo,
)
from tests.support import moorage, require


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("controller", {TABLE, PLANNER_UNIT}),
        ("node", {PLUGIN, DROP_IN, NODE_UNIT}),
        ("login", {PLUGIN, DROP_IN}),
    ],
)
def test_a_role_gets_its_parts_and_leaves_the_sites_files_alone(host, role, expected):
    before, times = host.snapshot(), host.snapshot(times=True)
    host.install(role)
    assert set(filter(host.has, (TABLE, PLANNER_UNIT, PLUGIN, DROP_IN, NODE_UNIT))) == expected
    assert all(host.snapshot(times=True)[name] == times[name] for name in SITE)

    installed = host.snapshot(times=True)
    assert host.install(role).steps == host.install().steps == host.refresh().steps == []
    assert host.snapshot(times=True) == installed

    host.uninstall()
    assert host.snapshot() == before
    assert host.uninstall().steps == []
    assert host.snapshot() == before


def test_an_empty_folder_is_empty_again(make_host):
    host = make_host(base={})
    assert "set planner.host" in todo(host.install(*ALL))
    host.uninstall()
    assert host.snapshot() == {}


def test_the_first_config_follows_slurm_conf_and_enforces_nothing(make_host):
    host = make_host(
        {
            SLURM_CONF: "clustername=C\nInclude %c.conf # more\nSlurmctldHost=spare\n#SlurmUser=no",
            "etc/slurm/c.conf": 'slurmctldhost=head(10.0.0.1)\nSlurmUser="svc" \\\n'
            "AuthInfo=cred_expire=10,socket=/run/m.sock\nJobSubmitPlugins=require_timelimit\n",
        }
    )
    assert "JobSubmitPlugins=require_timelimit,lua" in todo(host.install(*ALL))
    site = config.load(host.root / CONFIG)
    assert (site.planner.host, site.cluster.slurm_user) == ("10.0.0.1", "svc")
    assert site.cluster.munge_socket == "/run/m.sock"
    assert site.preemption.mode == site.time_limit.mode == site.containers.staging == "observe"
    assert (site.flush_behind.mode, site.urgent) == ("off", ())
    assert "User=svc\n" in host.read(PLANNER_UNIT)
    assert "planner_host=10.0.0.1" in host.read("etc/moorage/plugstack.conf")


def test_a_controller_whose_name_is_loopback_is_told(make_host):
    host = make_host({"etc/hosts": "127.0.0.1 localhost\n127.0.1.1\thead.example head\n"})
    assert "nodes cannot reach the planner" in todo(host.install("controller"))


def test_every_user_can_read_the_files_whatever_the_umask(host):
    before, umask = host.snapshot(), os.umask(0o077)
    try:
        host.install(*ALL)
    finally:
        os.umask(umask)
    new = {name: entry[0] & 0o777 for name, entry in host.snapshot().items() if name not in before}
    assert new.pop("var/lib/moorage-install/lock") == 0o600
    assert set(new.values()) == {0o644, 0o755}
    assert new["usr/local/lib/moorage/moorage-sif"] == 0o755


def test_a_dry_run_names_what_a_real_one_does_and_changes_nothing(host):
    for run in (lambda **dry: host.install(*ALL, hook=True, **dry), host.uninstall):
        before = host.snapshot(times=True)
        foreseen = run(dry_run=True).steps
        assert host.snapshot(times=True) == before
        assert foreseen == run().steps != []


def test_roles_add_up_and_come_off_one_by_one(make_host):
    host, controller = make_host(), make_host()
    before = host.snapshot()
    host.install("controller", hook=True)
    assert host.install("node").record.choices.roles == ("controller", "node")
    controller.install("controller", hook=True)
    host.uninstall("node")
    assert host.snapshot() | {RECORD: None} == controller.snapshot() | {RECORD: None}
    host.install("login")
    with pytest.raises(BadInputError, match="role login"):
        host.uninstall("controller", purge=True)
    host.uninstall("controller")
    assert (host.read(SCRIPT), host.has(PLUGIN), host.has(TABLE)) == (SITE_SCRIPT, True, False)
    host.uninstall("login")
    assert host.snapshot() == before


def test_an_upgrade_replaces_what_is_unedited_and_drops_what_is_no_longer_shipped(
    host, monkeypatch
):
    host.install(*ALL)
    host.write(NODE_UNIT, "the admin's")
    host.write(CONFIG, '[planner]\nstate_dir = "/srv/state"\n')
    host.manual = {"share/man/man8/moorage.8": "a page"}
    monkeypatch.setattr(plugin, "files", lambda _: {"moorage.so": b"newer"})
    with open(host.root / PLUGIN, "rb") as mapped_by_slurmd:
        done = actions(host.install())
        assert mapped_by_slurmd.read() == b"plugin"
    assert (done[PLUGIN], done[PLANNER_UNIT], done[NODE_UNIT]) == ("update", "update", "keep")
    assert (host.read(PLUGIN), host.read(NODE_UNIT)) == ("newer", "the admin's")
    assert not host.has("usr/local/share/man/man1")
    assert not host.has("usr/local/lib/moorage/moorage-sif")
    host.uninstall()
    left = {name for name, entry in host.snapshot().items() if entry[2] is not None}
    assert left == {*SITE, NODE_UNIT, CONFIG}


def test_files_that_were_there_first_are_never_changed_or_removed(make_host):
    host = make_host({CONFIG: "[planner]\nport = 7000\n", DROP_IN: "# theirs\n"})
    (host.root / NODE_UNIT).parent.mkdir(parents=True)
    (host.root / NODE_UNIT).symlink_to("/dev/null")
    before = host.snapshot()
    done = actions(host.install(*ALL))
    assert (done[DROP_IN], done[NODE_UNIT], done.get(CONFIG)) == ("keep", "keep", None)
    assert "planner_port=7000" in host.read("etc/moorage/plugstack.conf")
    host.uninstall()
    assert host.snapshot() == before


def test_a_refresh_makes_slurmctld_read_a_new_table_even_within_one_second(host):
    host.install("controller", hook=True)
    for mode in ("enforce", "off"):
        loaded_s = int((host.root / SCRIPT).stat().st_mtime)
        host.write(CONFIG, f'[preemption]\nmode = "{mode}"\n')
        assert actions(host.refresh()) == {TABLE: "update", SCRIPT: "touch"}
        assert f'preemption = "{mode}"' in host.read(TABLE)
        assert int((host.root / SCRIPT).stat().st_mtime) > loaded_s
    loaded_s = int((host.root / SCRIPT).stat().st_mtime)
    host.uninstall()
    assert int((host.root / SCRIPT).stat().st_mtime) > loaded_s
    assert not host.has(TABLE)


def test_a_guessed_config_is_made_again_once_slurm_conf_is_named(make_host):
    conf = "/opt/slurm/etc/slurm.conf"
    files = {conf[1:]: "SlurmctldHost=head\nSlurmUser=slurmadm\n"}
    untouched, edited = make_host(files, base={}), make_host(files, base={})
    for host in (untouched, edited):
        assert "--slurm-conf" in todo(host.install("controller"))
    edited.write(CONFIG, edited.read(CONFIG) + "# ours\n")

    assert actions(untouched.install(slurm_conf=conf))[CONFIG] == "update"
    assert 'host = "head"' in untouched.read(CONFIG)
    assert "User=slurmadm\n" in untouched.read(PLANNER_UNIT)
    assert CONFIG not in actions(edited.install(slurm_conf=conf))


def test_a_refresh_sends_no_job_to_a_folder_that_the_unit_lacks(host):
    host.install("node")
    host.write(CONFIG, '[node]\nrun_dir = "/run/elsewhere"\n')
    before = host.snapshot(times=True)
    with pytest.raises(MoorageError, match=r"/run/elsewhere.*run `moorage install`"):
        host.refresh()
    assert host.snapshot(times=True) == before
    host.install()
    assert host.refresh().steps == []


def test_a_bad_config_stops_an_install_and_a_refresh_but_no_uninstall(host):
    host.install(*ALL, hook=True)
    host.write(CONFIG, "[preemption]\nmode = 3\n")
    before = host.snapshot(times=True)
    for run in (host.install, host.refresh):
        with pytest.raises(BadInputError, match=r"moorage\.toml"):
            run()
    assert host.snapshot(times=True) == before
    host.uninstall()
    assert host.read(SCRIPT) == SITE_SCRIPT


def test_uninstall_waits_for_the_daemons_and_purge_takes_what_they_left(host):
    host.write("etc/systemd/system/multi-user.target.wants/other.service", "")
    for folder in ("var/lib", "var/cache", "run"):
        (host.root / folder).mkdir(parents=True)
    before = host.snapshot()
    host.install(*ALL)
    link = host.root / "etc/systemd/system/multi-user.target.wants/moorage-node.service"
    link.symlink_to(f"/{NODE_UNIT}")
    host.write(CONFIG, '[node]\nrun_dir = "/run/moorage/%n"\n')
    for name in ("var/lib/moorage/planner.json", "run/moorage/n1/lock", "var/cache/moorage/a.sif"):
        host.write(name, "")
    (host.root / "var/lib/moorage/link").symlink_to(host.root / "etc/slurm")
    with open(host.root / "run/moorage/n1/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(MoorageError, match="disable --now moorage-node`"):
            host.uninstall()
        assert host.has(PLUGIN)
    host.uninstall()
    assert host.has(CONFIG) and host.has("var/lib/moorage/planner.json")
    host.uninstall(purge=True)
    assert host.snapshot() == before


def test_purge_leaves_a_folder_that_the_site_chose(make_host):
    host = make_host({CONFIG: '[containers]\ncache_dir = "/scratch"\n', "scratch/theirs": ""})
    host.install("node")
    assert "/scratch" in todo(host.uninstall(purge=True))
    assert host.has("scratch/theirs")


def test_links_in_an_image_never_lead_out_of_it(make_host, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    inside = str(outside).lstrip("/")
    host = make_host(base={f"{inside}/{Path(name).name}": text for name, text in SITE.items()})
    (host.root / "etc").mkdir()
    (host.root / "etc/slurm").symlink_to(outside)
    (host.root / "usr").symlink_to("../" * 30 + inside)
    before = host.snapshot()
    host.install(*ALL, hook=True)
    assert host.read(f"{inside}/job_submit.lua").startswith(LUA_LINE)
    assert snapshot(outside) == {}
    host.uninstall()
    assert host.snapshot() == before


def test_a_record_of_format_1_is_upgraded_and_uninstalled(make_host):
    sample = Path(__file__).with_name("record-1.json")
    record = json.loads(sample.read_text())
    for upgrade in (False, True):
        host = make_host()
        before = host.snapshot()
        # Each file of the sample held its own path.
        for name, digests in record["files"].items():
            assert digests == [hashlib.sha256(name.encode()).hexdigest()]
            host.write(name[1:], f"#{name}" if name == f"/{CONFIG}" else name)
        host.write(SCRIPT, f"{record['lines'][f'/{SCRIPT}'][0]['text']}\n{SITE_SCRIPT}")
        host.write(RECORD, sample.read_text())
        if upgrade:
            assert "keep" not in actions(host.install()).values()
            assert host.read(SCRIPT) == f"{LUA_LINE}\n{SITE_SCRIPT}"
        host.uninstall(purge=True)
        assert host.snapshot() == before


@pytest.mark.parametrize(
    ("text", "said"), [('{"version": 2, "files": 1}', "newer Moorage"), ("{", "is damaged")]
)
def test_a_record_that_cannot_be_read_stops_everything(make_host, text, said):
    host = make_host({RECORD: text})
    before = host.snapshot()
    for run in (lambda: host.install("node"), host.uninstall):
        with pytest.raises(MoorageError, match=said):
            run()
    assert host.snapshot() == before


def test_the_command_builds_the_real_plugin_and_a_second_run_changes_nothing(host):
    require(shutil.which("sbatch"), "Slurm")
    before = host.snapshot()
    command = ("install", "--role=controller", "--role=node", "--destdir", host.root)
    first = moorage(*command)
    assert first.returncode == 0, first.stderr
    assert f"create /{PLUGIN}\n" in first.stdout
    assert f"--hook):\n    {LUA_LINE}\n" in first.stdout
    assert (host.root / PLUGIN).read_bytes().startswith(b"\x7fELF")
    assert host.has("usr/local/share/man/man5/moorage.toml.5")
    assert host.has("usr/local/share/bash-completion/completions/moorage")
    installed = host.snapshot(times=True)
    second = json.loads(moorage(*command, "--json").stdout)
    assert (second["changed"], second["files"], second["roles"]) == (False, [], list(ALL[:2]))
    assert host.snapshot(times=True) == installed
    assert moorage("uninstall", "--destdir", host.root).returncode == 0
    assert host.snapshot() == before


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["install"], "--role controller, node or login"),
        (["install", "--role=master"], "'controller', 'node', 'login'"),
        (["install", "--refresh"], "not installed here"),
        (["install", "--role=login", "--slurm-conf=/etc/none"], "none: not a slurm.conf"),
        (["install", "--role=login", "--prefix=/my apps"], "a space"),
        (["install", "--role=node", "--image=a.sif"], "as the host will see it"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(host, arguments, said):
    before = host.snapshot(times=True)
    done = moorage(*arguments, "--destdir", host.root)
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    assert host.snapshot(times=True) == before
