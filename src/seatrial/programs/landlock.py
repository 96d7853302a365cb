"""Confines this process with Landlock and seccomp, and then becomes another program. Neither needs any privilege.

It runs as a script, before the program's first instruction, so it imports only the standard library:

    python landlock.py '{"read": [...], "run": [...], "write": [...], "sockets": "none"}' PROGRAM ARGUMENT...
"""

import ctypes
import json
import os
import platform
import socket
import struct
import sys
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _IO_URING_SETUP = 444, 445, 446, 425
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _TRUNCATE = 1, 2, 4, 8, 1 << 14
# By the version of Landlock, the number of rights that it knows. Later ones add nothing that matters here.
_RIGHTS = {1: 13, 2: 14, 3: 15}
_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 22, 24, 38
# By machine, seccomp's name for it and the numbers of socket() and connect().
_MACHINES = {"x86_64": (0xC000003E, 41, 42), "aarch64": (0xC00000B7, 198, 203)}


def version() -> int:
    """Returns 0 where a program cannot be confined."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return 0
    return max(int(ctypes.CDLL(None).syscall(_CREATE_RULESET, None, 0, 1)), 0)


def _call(function: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    result = int(getattr(ctypes.CDLL(None, use_errno=True), function)(*words))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _limit_files(read: list[str], run: list[str], write: list[str]) -> None:
    """It also hides the memory and the environment of each process that is not confined with this one."""
    known = (1 << _RIGHTS[min(version(), max(_RIGHTS))]) - 1
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("Q", known), 8, 0)
    reading = _READ_FILE | _READ_FOLDER
    for paths, rights in ((read, reading), (run, reading | _EXECUTE), (write, known & ~_EXECUTE)):
        for path in filter(os.path.exists, paths):
            fitting = known if Path(path).is_dir() else _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
            descriptor = os.open(path, os.O_PATH)
            _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights & fitting, descriptor), 0)
            os.close(descriptor)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)


def _limit_sockets(sockets: str) -> None:
    """`sockets` is one of `untrusted.Sockets`."""
    machine, socket_call, connect_call = _MACHINES[platform.machine()]
    load, mask, equals, at_least, answer = 0x20, 0x54, 0x15, 0x35, 0x06
    allow, refuse = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x00050001)
    # Each line is an operation, the lines to skip if it holds and if it does not, and its operand.
    program = [(load, 0, 0, 4), (equals, 1, 0, machine), refuse]
    program += [(load, 0, 0, 0), (at_least, 0, 1, 0x40000000), refuse, (equals, 0, 1, _IO_URING_SETUP), refuse]
    if sockets == "listen":
        program += [(equals, 0, 1, connect_call), refuse]
    program += [(equals, 1, 0, socket_call), allow, (load, 0, 0, 16), (equals, 0, 1, socket.AF_UNIX)]
    program.append(allow if sockets == "unix" else refuse)
    if sockets == "listen":
        # A datagram needs no connection. The upper bits of the type are flags.
        program += [(load, 0, 0, 24), (mask, 0, 0, 0xF), (equals, 1, 0, socket.SOCK_STREAM), refuse]
    program.append(allow if sockets in ("listen", "network") else refuse)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    _call("prctl", _PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def _drop_capabilities() -> None:
    """With root's, a program could read another's environment in spite of Landlock."""
    for capability in range(64):
        ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, ctypes.c_long(capability), 0, 0, 0)


if __name__ == "__main__":
    allowed = json.loads(sys.argv[1])
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _drop_capabilities()
    _limit_files(allowed["read"], allowed["run"], allowed["write"])
    _limit_sockets(allowed["sockets"])
    os.execv(sys.argv[2], sys.argv[2:])
