"""A real PostgreSQL, from Debian's packages, on loopback or in the network of a test node.

with running_postgres(node) as postgres:
    uri = postgres.create_database("authz")
    assert postgres.sql("authz", "select 1") == "1"
"""

import contextlib
import functools
import os
import re
import subprocess
from pathlib import Path

import pytest

from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import private_folder
from tests.support.engines import free_port
from tests.support.node_isolation import ADDRESS
from tests.support.node_programs import apt, built_once, cache_lock, refresh_package_lists, succeed, why_no_node
from tests.support.waiting import eventually

USER, PASSWORD = "postgres", "database-hunter2"
# PostgreSQL refuses to run as root. Under another number it can still read root's cache.
_UNPRIVILEGED = ["unshare", "--map-user=65534", "--map-group=65534"]
_ENVIRONMENT = {"PATH": os.defpath}
_SETTINGS = ["fsync=off", "jit=off", "autovacuum=off", "shared_buffers=32MB", "max_connections=300"]


class Postgres:
    def __init__(self, programs, folder, host, port, group):
        self.host, self.port, self.log = host, port, folder / "log"
        self._folder, self._group = folder, group
        # A socket in the file system is reachable from every network namespace.
        client = Path("/usr/lib/postgresql") / programs.parent.name / "bin/psql"
        self._psql = [client, f"--host={folder}", f"--port={port}", f"--username={USER}", "-XAtq", "-vON_ERROR_STOP=1"]

    def uri(self, database, user=USER, password=PASSWORD):
        return f"postgres://{user}:{password}@{self.host}:{self.port}/{database}?sslmode=disable"

    def create_database(self, name, template="template1"):
        """Returns its URI. A database that nobody is connected to can be a `template`, which copies it."""
        self.sql("postgres", f'create database "{name}" template "{template}"')
        return self.uri(name)

    def sql(self, database, statements):
        """Returns the rows, one on each line, with `|` between columns."""
        return succeed(*self._psql, database, input=statements, text=True).strip()

    def is_up(self):
        return subprocess.run([*self._psql, "--command=select 1", "postgres"], capture_output=True).returncode == 0

    @contextlib.contextmanager
    def transaction(self, database, statements):
        """Keeps a transaction open after `statements`, with its locks, so that a migration stops at a known place."""
        name = f"held-{os.urandom(4).hex()}"
        script = f"begin; {statements}; set application_name = '{name}'; select pg_sleep(900)"
        log = self._folder / name
        self._group.start([*self._psql, f"--command={script}", database], cwd=self._folder, log=log, env=_ENVIRONMENT)
        session = f"from pg_stat_activity where application_name = '{name}'"
        eventually(lambda: self.sql(database, f"select 1 {session}"), log.read_text)
        try:
            yield
        finally:
            self.sql(database, f"select pg_terminate_backend(pid, 60000) {session}")


@contextlib.contextmanager
def running_postgres(node=None):
    """With a `node`, its pods and `node.inside` reach the server at the address in its URIs, and nothing else does."""
    if reason := why_no_node():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    programs, host, port = _programs(), ADDRESS if node else "127.0.0.1", free_port()
    with private_folder() as folder, ProcessGroup() as group:
        (folder / "password").write_text(PASSWORD)
        access = [f"--username={USER}", "--pwfile=password", "--auth-local=trust", "--auth-host=md5"]
        succeed(*_UNPRIVILEGED, programs / "initdb", "--no-sync", "--no-locale", "-EUTF8", *access, "data", cwd=folder)
        with (folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all samenet md5\n")
        command = [*_UNPRIVILEGED, programs / "postgres", "-D", "data", "-h", host, "-p", str(port), "-k", folder]
        command += [f"--{setting}" for setting in _SETTINGS]
        postgres = Postgres(programs, folder, host, port, group)
        command = node.in_network(*command) if node else command
        server = group.start(command, cwd=folder, log=postgres.log, env=_ENVIRONMENT)

        def is_up():
            assert server.poll() is None, postgres.log.read_text()
            return postgres.is_up()

        eventually(is_up, "PostgreSQL")
        try:
            yield postgres
        finally:
            # Its children leave the process group, and only the server removes its shared memory.
            succeed(*_UNPRIVILEGED, programs / "pg_ctl", "stop", "--mode=immediate", "--pgdata=data", cwd=folder)


@functools.cache
def _programs():
    return next(built_once("debian-postgresql-server", _unpack).glob("usr/lib/postgresql/*/bin"))


def _unpack(folder):
    """Installing the server would start it as a service of the machine, so only what it depends on is installed."""
    with cache_lock("apt"):
        refresh_package_lists()
        name = re.search(r"postgresql-[0-9]+", succeed("apt-cache", "depends", "postgresql", text=True))[0]
        apt("download", name, cwd=folder)
        package = next(folder.glob("*.deb"))
        apt("satisfy", "--no-install-recommends", succeed("dpkg-deb", "--field", package, "Depends", text=True).strip())
    succeed("dpkg-deb", "--extract", package, folder)
    package.unlink()
