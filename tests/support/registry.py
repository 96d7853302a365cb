"""A real OCI registry on loopback: Debian's build of CNCF Distribution."""

import contextlib
import json
import re
import subprocess
import time

from tests.support.node_programs import unpacked

USER, PASSWORD = "platform", "made-up"
_BCRYPT_OF_PASSWORD = "$2b$04$jeRr2FiI9GV.dUtIxnLYl.jEeJL0mLVfhbABuyq9CdFa/ALPise6K"


@contextlib.contextmanager
def running_registry(folder, is_private=False):
    """Yields its HOST:PORT. It speaks plain HTTP, and keeps its data and its `log` in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    configuration = {
        "version": 0.1,
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": "127.0.0.1:0"},
    }
    if is_private:
        (folder / "htpasswd").write_text(f"{USER}:{_BCRYPT_OF_PASSWORD}\n")
        configuration["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    (folder / "config.yaml").write_text(json.dumps(configuration))
    command = [unpacked("docker-registry") / "usr/bin/docker-registry", "serve", folder / "config.yaml"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env={}) as process:
        try:
            while not (listening := re.search(r"listening on ([\d.:]+)\D", (folder / "log").read_text())):
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.02)
            yield listening[1]
        finally:
            process.kill()
