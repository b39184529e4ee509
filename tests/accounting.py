"""A real slurmdbd on a MariaDB of its own, for a sandbox to keep its accounts in."""

import getpass
import os
import subprocess
from pathlib import Path

import psutil

from moorage import sandbox
from moorage.sandbox.cluster import _claim_ports, _listens
from moorage.sandbox.files import program
from moorage.slurm.plugins import compile_library
from tests.support import wait_for

# It lasts for one test, so nothing need reach the disk.
MARIADB = (
    *("--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M", "--skip-innodb-doublewrite"),
    *("--innodb-flush-log-at-trx-commit=0", "--debug-no-sync"),
)


class Database:
    """MariaDB listens on a socket in a closed folder, and slurmdbd on loopback."""

    def __init__(self, folder):
        self._folder, self._daemons = folder, []
        ((self._port, self._claim),) = _claim_ports(1).items()
        # What a cluster's slurm.conf needs.
        self.settings = {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": "127.0.0.1",
            "AccountingStoragePort": str(self._port),
            "AccountingStoragePass": f"{folder}/munge.sock",
        }

    def start(self):
        folder, user = self._folder, getpass.getuser()
        folder.mkdir(mode=0o755)
        private = folder / "private"
        private.mkdir(mode=0o700)
        _write_secret(private / "munge.key", os.urandom(128))
        self._start(
            *("munged", "--foreground", "--force", f"--socket={folder}/munge.sock"),
            *(f"--{name}-file={private}/munge.{name}" for name in ("key", "pid", "seed")),
            ready=(folder / "munge.sock").exists,
        )

        options = ("--no-defaults", f"--user={user}", f"--datadir={private}/data", *MARIADB)
        # A server that starts deletes the temporary tables of any other in the same folder.
        options += (f"--tmpdir={private}",)
        install = [program("mariadb-install-db"), *options, "--skip-test-db", "--skip-name-resolve"]
        subprocess.run(install, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
        sql = private / "sql.sock"
        # slurmdbd would make it, but with Debian 13's client library it then fails to start.
        (private / "first.sql").write_text("CREATE DATABASE slurm_acct_db;\n")
        self._start(
            *("mariadbd", *options, "--skip-networking", "--skip-grant-tables", f"--socket={sql}"),
            f"--init-file={private}/first.sql",
            ready=lambda: "ready for connections" in (folder / "mariadbd.log").read_text(),
        )

        settings = {
            "AuthInfo": f"socket={folder}/munge.sock",
            "CommunicationParameters": "NoInAddrAny",
            "DbdHost": "localhost",
            "DbdPort": self._port,
            "SlurmUser": user,
            "PidFile": private / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageUser": user,
        }
        text = "".join(f"{key}={value}\n" for key, value in settings.items())
        _write_secret(private / "slurmdbd.conf", text.encode())
        shim = private / "loopback.so"
        compile_library([Path(sandbox.__file__).with_name("loopback.c")], shim)
        daemon = self._start(
            *("slurmdbd", "-D"),
            # It looks for its own file beside slurm.conf.
            env={"SLURM_CONF": private / "slurm.conf", "MYSQL_UNIX_PORT": sql, "LD_PRELOAD": shim},
            ready=lambda: _listens(self._port),
        )
        listening = psutil.Process(daemon.pid).net_connections("inet")
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}

    def stop(self):
        for daemon in reversed(self._daemons):
            daemon.kill()
            daemon.wait()
        self._claim.close()

    def _start(self, name, *arguments, ready, env=None):
        log = self._folder / f"{name}.log"
        with log.open("wb") as output:
            daemon = subprocess.Popen(
                [program(name), *arguments],
                env={"PATH": os.defpath, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._daemons.append(daemon)
        wait_for(lambda: daemon.poll() is not None or ready(), f"{name} to start")
        assert daemon.poll() is None, log.read_text()
        return daemon


def _write_secret(path, content):
    path.touch(mode=0o600)
    path.write_bytes(content)


def add_accounts(cluster, *commands):
    """Each is the words after `sacctmgr`. Returns once slurmctld knows of them all."""
    for command in (*commands, "add qos last"):
        cluster.out("sacctmgr", "--immediate", *command.split())
    # slurmdbd tells the controller afterwards, in order.
    cache = ("scontrol", "show", "assoc_mgr", "flags=qos")
    wait_for(lambda: "QOS=last(" in cluster.out(*cache), "slurmctld to learn the accounts")
