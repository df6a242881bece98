"""A PostgreSQL server and a PgBouncer of the tests' own."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sql

from tests.support.server import eventually, free_port

PASSWORD = "s3cret-word"


def programs():
    on_path = shutil.which("pg_ctl")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    return found[-1].parent if found else None


class Postgres:
    def __enter__(self):
        self._folder = tempfile.mkdtemp(prefix="raygate-postgres-")
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        self._port, self._databases = free_port(), 0
        self._run("initdb", "--username=raygate", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C")
        self.start()
        return self

    def __exit__(self, *_):
        self._run("pg_ctl", "stop", "--mode=immediate")  # it need not save what is about to be deleted
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -F -N 300"
        self._run("pg_ctl", "start", "--log", f"{self._folder}/log", "--options", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", f"--mode={mode}")

    def new_database(self):
        self._databases += 1
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"create database db{self._databases}")
        return self._url(f"db{self._databases}")

    def _url(self, database):
        return f"postgresql://raygate:{PASSWORD}@127.0.0.1:{self._port}/{database}"

    def _run(self, program, *arguments):
        command = [programs() / program, "--pgdata", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)


def at_port(url, port):
    return sql.make_url(url).set(port=port).render_as_string(hide_password=False)


@contextmanager
def pgbouncer(url):
    """Give the URL of a pooler in transaction mode, which hands each transaction another of its sessions."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("PgBouncer is not installed, so the store was not tested behind it")
    port = free_port()
    settings = f"""
[databases]
* = host=127.0.0.1 port={sql.make_url(url).port} user=raygate
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_round_robin = 1
server_login_retry = 1
"""
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as file:
        file.write(settings)
        file.flush()
        Path(file.name).chmod(0o644)
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen([program, "--quiet", file.name], user=user) as process:
            try:
                eventually(lambda: _listens(port))
                yield at_port(url, port)
            finally:
                process.kill()


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
