"""Private network, mount, PID and host-name namespaces, with no route out, that end with the test process."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import fcntl
import os
import select
import socket
import time
from pathlib import Path

from seatrial.programs.group import ProcessGroup
from seatrial.programs.scratch import private_folder
from tests.support.node_programs import cache_lock, succeed

ADDRESS = "10.244.0.1"
_CLONE_NEWNET = 0x40000000
# Process 1 of the namespaces. Ignoring SIGCHLD makes the kernel reap the orphans that it inherits.
_INIT = f"""
hostname node
mount --make-rshared /
mount -t tmpfs none /run
mount -t tmpfs none /var/log
mount -t tmpfs none /var/lib
# The kubelet insists on these values, and would otherwise set them for the whole machine.
for area in kernel vm; do mount -o bind,ro /proc/sys/$area /proc/sys/$area; done
pretend() {{ echo $2 > /run/pretended-${{1#*/}}; mount --bind /run/pretended-${{1#*/}} /proc/sys/$1; }}
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
pretend vm/overcommit_memory 1
ip link set lo up
ip link add pods up type bridge
ip address add {ADDRESS}/24 dev pods
ip route add default dev pods
touch isolated
exec env --ignore-signal=CHLD sleep infinity
"""


class Isolation:
    def __init__(self, folder, group, path):
        self.folder, self._group, self._environment = folder, group, {"PATH": path, "HOME": str(folder)}
        flags = ["--net", "--mount", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc"]
        log = folder / "init.log"
        outer = group.start(["unshare", *flags, "sh", "-ec", _INIT], cwd=folder, log=log, env=self._environment)
        while not (folder / "isolated").exists():
            assert outer.poll() is None, log.read_text()
            time.sleep(0.02)
        self.pid = int(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text())
        self.daemons = {}

    def start(self, program, *arguments):
        log = self.folder / f"{program}.log"
        command = self._entering(program, *arguments)
        self.daemons[log] = self._group.start(command, cwd=self.folder, log=log, env=self._environment)

    def run(self, *command, **options):
        return succeed(*self._entering(*command), env=self._environment, **options)

    def enter_network(self):
        """Moves the calling thread, and the threads and processes that it starts later."""
        with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "could not enter the node's network")

    @contextlib.asynccontextmanager
    async def relay(self, host, port):
        """Yields a port of 127.0.0.1 that leads to `host` and `port` inside."""
        tasks = set()

        async def connect(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError):
                with await loop.run_in_executor(inside, socket.socket) as far:
                    far.setblocking(False)
                    await loop.sock_connect(far, (host, port))
                    far_reader, far_writer = await asyncio.open_connection(sock=far.dup())
                with contextlib.closing(far_writer):
                    await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))

        def accept(reader, writer):
            tasks.add(task := loop.create_task(connect(reader, writer)))
            task.add_done_callback(tasks.discard)

        loop = asyncio.get_running_loop()
        with concurrent.futures.ThreadPoolExecutor(1, initializer=self.enter_network) as inside:
            server = await asyncio.start_server(accept, "127.0.0.1", 0)
            try:
                yield server.sockets[0].getsockname()[1]
            finally:
                server.close()
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    def _entering(self, *command):
        # Containers' files must be readable by the users that they run as.
        shell = ["sh", "-c", 'umask 022 && cd "$HOME" && exec "$@"', "-"]
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--pid", "--uts", *shell, *map(str, command)]


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while chunk := await reader.read(2**16):
            writer.write(chunk)
            await writer.drain()


@contextlib.contextmanager
def isolated(path):
    with contextlib.ExitStack() as stack:
        stack.callback(_remove_control_groups)
        stack.enter_context(cache_lock("nodes", fcntl.LOCK_SH))
        folder = stack.enter_context(private_folder())
        after_the_kill = stack.enter_context(contextlib.ExitStack())
        isolation = Isolation(folder, stack.enter_context(ProcessGroup()), path)
        # Process 1 is the last to end.
        init = os.pidfd_open(isolation.pid)
        after_the_kill.callback(os.close, init)
        after_the_kill.callback(select.select, [init], [], [], 60)
        yield isolation


def _remove_control_groups():
    """They are the one thing that outlives the namespaces. The last node removes them; only an empty one can go."""
    with contextlib.suppress(BlockingIOError), cache_lock("nodes", fcntl.LOCK_EX | fcntl.LOCK_NB):
        root = Path("/sys/fs/cgroup")
        for top in [*root.glob("k8s.io"), *root.glob("*/k8s.io")]:
            for folder, _, _ in os.walk(top, topdown=False):
                with contextlib.suppress(OSError):
                    Path(folder).rmdir()
