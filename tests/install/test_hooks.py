"""How Moorage's line goes into the site's job_submit.lua and plugstack.conf, and out again."""

import os
import shutil
import subprocess

import pytest

from tests.install.hosts import (
    ALL,
    DROP_IN,
    INCLUDE_LINE,
    LUA_LINE,
    PLUGSTACK,
    SCRIPT,
    SITE,
    SITE_SCRIPT,
    SLURM_CONF,
    actions,
    todo,
)
from tests.support import require

MODULE = "etc/moorage/moorage_submit.lua"
BODY = SITE_SCRIPT.removesuffix("return slurm.SUCCESS\n")
SCRIPTS = {
    "a final return": SITE_SCRIPT,
    "no return": BODY,
    "no final newline": BODY + "return slurm.SUCCESS -- the end",
    "CRLF": SITE_SCRIPT.replace("\n", "\r\n"),
    "a #! line": "#!/usr/bin/lua\n" + SITE_SCRIPT,
    "an early return": BODY + "if true then return 0 end\nerror('not reached')\n",
    "return in text": "--[==[\nreturn 1 ]]\n]==]\n"
    + BODY
    + "return #[[\nreturn]] - 6;\n\n-- end\n",
    "strict globals": BODY + "setmetatable(_G, {__index = error, __newindex = error})\n",
    "locals that hide Lua's own": "local dofile, xpcall, debug\n" + SITE_SCRIPT,
    "Latin-1": b"-- caf\xe9\n" + SITE_SCRIPT.encode(),
}
# Loads the script as slurmctld does, and submits a job that only Moorage's module would refuse.
CONTROLLER = """
local root, real_dofile = arg[1], dofile
function dofile(path) return real_dofile(path:find(root, 1, true) and path or root .. path) end
local function say(...) print(string.format(...)) end
slurm = {SUCCESS = 0, ERROR = -1, ESLURM_ACCESS_DENIED = 2002, log_error = say, log_user = say}
local loaded = assert(loadfile(root .. "/etc/slurm/job_submit.lua"))()
local job = {reservation = "moorage_1"}
print(loaded or 0, slurm_job_submit(job), job.comment, type(slurm_job_modify))
"""


def submit(host):
    require(shutil.which("lua5.1"), "Lua")
    done = subprocess.run(
        ["lua5.1", "-", host.root], input=CONTROLLER, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1].split()


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_sites_script_still_runs_first_and_is_restored_to_the_byte(make_host, name):
    host = make_host({SCRIPT: SCRIPTS[name]})
    before = host.snapshot()
    assert submit(host) == ["0", "0", "site", "function"]
    host.install("controller", hook=True)
    assert submit(host) == ["0", "2002", "site", "function"]
    assert host.install(hook=True).steps == []
    host.write(MODULE, "this is no Lua")
    assert submit(host) == ["0", "0", "site", "function"]
    (host.root / MODULE).unlink()
    assert submit(host) == ["0", "0", "site", "function"]
    host.uninstall()
    assert host.snapshot() == before


def test_a_script_that_refuses_to_load_still_does(make_host):
    host = make_host({SCRIPT: BODY + "return slurm.ERROR\n"})
    host.install("controller", hook=True)
    assert submit(host)[0] == "-1"


@pytest.mark.parametrize("start", ["\ufeff", "\ufeff#!lua\n"])
def test_a_byte_order_mark_stays_first(make_host, start):
    host = make_host({SCRIPT: start + SITE_SCRIPT})
    host.install("controller", hook=True)
    assert host.read(SCRIPT) == f"{start}{LUA_LINE}\n{SITE_SCRIPT}"
    host.uninstall()
    assert host.read(SCRIPT) == start + SITE_SCRIPT


def test_edits_made_since_survive_an_uninstall(make_host):
    host = make_host({PLUGSTACK: "optional a.so"})
    host.install(*ALL, hook=True)
    assert host.read(PLUGSTACK) == f"optional a.so\n{INCLUDE_LINE}\n"
    host.write(PLUGSTACK, host.read(PLUGSTACK) + "optional b.so\n")
    host.write(SCRIPT, f"-- new\n{host.read(SCRIPT)}".replace("\n", "\r\n"))
    host.uninstall()
    assert host.read(PLUGSTACK) == "optional a.so\noptional b.so\n"
    assert host.read(SCRIPT) == f"-- new\n{SITE_SCRIPT}".replace("\n", "\r\n")


def test_a_line_that_the_site_took_out_comes_back_only_when_asked(host):
    host.install("controller", hook=True)
    host.write(SCRIPT, SITE_SCRIPT)
    assert LUA_LINE in todo(host.install())
    assert host.read(SCRIPT) == SITE_SCRIPT


def test_a_line_added_by_hand_is_used_and_left(make_host):
    host = make_host({SCRIPT: f"{LUA_LINE}\n{SITE_SCRIPT}"})
    before = host.snapshot()
    done = host.install("controller", hook=True)
    assert actions(done)[SCRIPT] == "touch"
    assert "job_submit.lua" not in todo(done)
    done = host.uninstall()
    assert (actions(done)[SCRIPT], "Take the line" in todo(done)) == ("touch", True)
    assert host.snapshot() == before


def test_the_module_stays_while_a_script_has_no_functions_without_it(make_host):
    host = make_host({SCRIPT: f"{LUA_LINE}\n"})
    host.install("controller")
    assert actions(host.uninstall())[MODULE] == "keep"
    assert submit(host)[-1] == "function"


def test_a_linked_script_stays_linked_with_its_owner_mode_and_attributes(make_host):
    require(os.geteuid() == 0, "root")
    host = make_host({SCRIPT: None, "srv/site.lua": SITE_SCRIPT})
    (host.root / SCRIPT).symlink_to("/srv/site.lua")
    target = host.root / "srv/site.lua"
    os.chown(target, 64030, 64031)
    target.chmod(0o640)
    os.setxattr(target, "trusted.label", b"theirs")
    before = host.snapshot()
    host.install("controller", hook=True)
    assert host.read("srv/site.lua").startswith(LUA_LINE)
    host.uninstall()
    assert host.snapshot() == before
    assert (target.stat().st_gid, os.getxattr(target, "trusted.label")) == (64031, b"theirs")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("-- Ansible managed\n" + SITE_SCRIPT, "a tool manages it"),
        ("--\n-- This file is managed by Puppet.\n" + SITE_SCRIPT, "a tool manages it"),
        ("\x1bLuaQ\0", "not text"),
        (SITE_SCRIPT, "hard links"),
    ],
)
def test_a_script_that_is_not_safe_to_edit_is_left_to_the_admin(make_host, text, reason):
    host = make_host({SCRIPT: text})
    if reason == "hard links":
        os.link(host.root / SCRIPT, host.root / "copy")
    said = todo(host.install("controller", hook=True))
    assert reason in said and LUA_LINE in said
    assert host.read(SCRIPT) == text


def test_a_script_of_moorages_making_stays_for_as_long_as_slurmctld_needs_one(make_host):
    plain = SITE[SLURM_CONF].replace("JobSubmitPlugins=lua\n", "")
    host = make_host({SCRIPT: None, SLURM_CONF: plain})
    before = host.snapshot()
    assert "JobSubmitPlugins=lua" in todo(host.install("controller"))
    assert (host.read(SLURM_CONF), submit(host)[1]) == (plain, "2002")
    host.write(SLURM_CONF, SITE[SLURM_CONF])
    host.uninstall()
    assert submit(host) == ["0", "0", "nil", "function"]
    host.write(SLURM_CONF, plain)
    host.uninstall()
    assert host.snapshot() == before


@pytest.mark.parametrize(
    ("plugstack", "drop_in"),
    [
        ("include /etc/slurm/plugstack.conf.d/*.conf\n", DROP_IN),
        ("include a.d/*.conf\ninclude\tspank.d/*.cfg # ours", "etc/slurm/spank.d/zz-moorage.cfg"),
        ("include spank-*.conf\n", "etc/slurm/spank-zz-moorage.conf"),
    ],
)
def test_the_drop_in_goes_where_the_site_includes_from(make_host, plugstack, drop_in):
    host = make_host({PLUGSTACK: plugstack})
    before = host.snapshot()
    assert host.install("login", hook=True).todo == []
    assert (host.read(PLUGSTACK), INCLUDE_LINE in host.read(drop_in)) == (plugstack, True)
    assert host.install().steps == []
    host.uninstall()
    assert host.snapshot() == before


@pytest.mark.parametrize(
    "plugstack",
    ["", "optional a.so", "# include plugstack.conf.d/*\n", "include plugstack.conf.d/*\r\n"],
)
def test_a_plugstack_with_no_working_include_gets_a_line_only_when_asked(make_host, plugstack):
    host = make_host({PLUGSTACK: plugstack})
    before = host.snapshot()
    assert INCLUDE_LINE in todo(host.install("login"))
    assert host.read(PLUGSTACK) == plugstack
    assert host.install(hook=True).todo == host.install().steps == []
    assert host.read(PLUGSTACK).split("\n")[-2:] == [INCLUDE_LINE, ""]
    host.uninstall()
    assert host.snapshot() == before


def test_a_missing_plugstack_is_made_where_slurm_conf_says(make_host):
    host = make_host({SLURM_CONF: SITE[SLURM_CONF] + "PlugStackConfig=/opt/slurm/stack\n"})
    before = host.snapshot()
    host.install("login")
    assert host.read("opt/slurm/stack") == f"{INCLUDE_LINE}\n"
    host.uninstall()
    assert host.snapshot() == before


@pytest.mark.parametrize("line", ["optional /usr/local/lib/moorage.so run_dir=/r", INCLUDE_LINE])
def test_the_plugin_is_never_loaded_twice(make_host, line):
    host = make_host({"etc/slurm/plugstack.conf.d/theirs": f"{line}\n"})
    said = todo(host.install("login", hook=True))
    assert ("already loads a Moorage plugin" in said) == (line != INCLUDE_LINE)
    assert (host.has(DROP_IN), host.read(PLUGSTACK)) == (False, SITE[PLUGSTACK])


def test_configless_slurm_gets_its_line_on_the_controller_alone(make_host):
    conf = SITE[SLURM_CONF] + "SlurmctldParameters=idle_on_node_suspend,enable_configless\n"
    # On a node, a relative pattern would be looked for beside the served copy.
    controller = make_host({SLURM_CONF: conf, PLUGSTACK: "include plugstack.conf.d/*\n"})

    def served():
        cache = "var/spool/slurmd/conf-cache"
        files = {"slurm.conf": conf, "plugstack.conf": controller.read(PLUGSTACK)}
        node = make_host(base={f"{cache}/{name}": text for name, text in files.items()})
        (node.root / "run/slurm").mkdir(parents=True)
        (node.root / "run/slurm/conf").symlink_to(f"/{cache}")
        done = node.install("node", hook=True)
        assert not [name for name in actions(done) if "slurm/" in name or cache in name]
        assert "planner_host=head" in node.read("etc/moorage/plugstack.conf")
        return todo(done)

    assert "from the controller" in served()
    assert "scontrol reconfigure" in todo(controller.install("controller", hook=True))
    assert controller.read(PLUGSTACK).endswith(f"{INCLUDE_LINE}\n")
    assert "from the controller" not in served()
