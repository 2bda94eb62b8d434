"""The seccomp filter that keeps sandboxed code to one process and to the memory that its limit counts.

A limit on address space holds for one process, and the limit on the number of processes doesn't bind root. So the
filter refuses new processes, though not threads, and the system calls that hold memory outside an address space.
"""

import errno
import struct

# The numbers of system calls on x86-64 and on ARM64, which has no fork.
_CLONE = (56, 220)
_REFUSED = {
    "fork": (57, None),
    "vfork": (58, None),
    "clone3": (435, 435),  # a filter can't read its flags. glibc falls back to clone
    "unshare": (272, 97),  # a new user namespace could mount a file system in memory
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "io_uring_setup": (425, 425),
    # The kernel's keyrings belong to no namespace, and may hold the user's Kerberos tickets.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # with the kernel's AUDIT_ARCH_ constants

# Classic BPF instructions, and the offsets in `struct seccomp_data` that they load.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_BITS_SET, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_FIRST_X32_CALL, _CLONE_THREAD = 0x40000000, 0x10000
_ALLOW, _REFUSE = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x50000 | errno.ENOSYS)


def seccomp_filter(machine: str) -> bytes:
    """Returns the filter for one of `ARCHITECTURES`, in the form that bubblewrap's `--seccomp` reads.

    An instruction is its operation, how many instructions to skip if its condition holds and if not, and its operand.
    """
    column = list(ARCHITECTURES).index(machine)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, ARCHITECTURES[machine]), _REFUSE]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL), _REFUSE]
    for numbers in _REFUSED.values():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), _REFUSE]
    program += [(_IF_EQUAL, 1, 0, _CLONE[column]), _ALLOW]
    program += [(_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_BITS_SET, 1, 0, _CLONE_THREAD), _REFUSE, _ALLOW]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
