"""The seccomp filter of every container. It closes what namespaces and resource limits leave open."""

import errno
import platform
import socket
import struct

# Each has its number on x86_64, and on aarch64.
_REFUSED_CALLS = {
    # The user's keyrings are inherited, and may hold credentials.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Memory that is held by these shows in no process.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # It can make a socket of any family without the call below.
    "io_uring_setup": (425, 425),
    # No operator needs these, and each is a common way into the kernel.
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "ptrace": (101, 117),
    "syslog": (103, 116),
}
_SOCKET_CALL = (41, 198)
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
# These are offsets in the kernel's `seccomp_data`.
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_FIRST_X32_CALL = 0x40000000


def seccomp_filter() -> bytes:
    """Returns a classic BPF program, as `bwrap --seccomp` reads it."""
    column, architecture = _ARCHITECTURES[platform.machine()]
    missing = _instruction(_RETURN, _FAIL | errno.ENOSYS)
    allow = _instruction(_RETURN, _ALLOW)
    # The 32-bit calls have other numbers, and would get past the list.
    program = [_instruction(_LOAD, _ARCHITECTURE), _instruction(_IF_EQUAL, architecture, skip_if_true=1), missing]
    program += [_instruction(_LOAD, _NUMBER), _instruction(_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_false=1), missing]
    for numbers in _REFUSED_CALLS.values():
        program += [_instruction(_IF_EQUAL, numbers[column], skip_if_false=1), missing]
    program += [_instruction(_IF_EQUAL, _SOCKET_CALL[column], skip_if_true=1), allow]
    # A network namespace does not hold every family: AF_VSOCK reaches the host of a virtual machine.
    program.append(_instruction(_LOAD, _FIRST_ARGUMENT))
    for family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK):
        program += [_instruction(_IF_EQUAL, family, skip_if_false=1), allow]
    program.append(_instruction(_RETURN, _FAIL | errno.EAFNOSUPPORT))
    return b"".join(program)


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
