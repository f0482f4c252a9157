"""Runs a program on a kernel that seems to have an older Landlock. It takes VERSION PROGRAM..."""

import ctypes
import fcntl
import os
import platform
import select
import struct
import sys

SECCOMP = {"x86_64": 317, "aarch64": 277}[platform.machine()]
CREATE_RULESET, ASKS_VERSION = 444, 1
LOAD, IF_EQUAL, RETURN, NOTIFY, ALLOW = 0x20, 0x15, 0x06, 0x7FC00000, 0x7FFF0000
SET_FILTER, NEW_LISTENER, RECEIVE, SEND = 1, 8, 0xC0502100, 0xC0182101
NO_NEW_PRIVS = 38

steps = [
    (LOAD, 0, 0, 0),  # The number of the call.
    (IF_EQUAL, 0, 3, CREATE_RULESET),
    (LOAD, 0, 0, 32),  # Its third argument.
    (IF_EQUAL, 0, 1, ASKS_VERSION),
    (RETURN, 0, 0, NOTIFY),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
libc.prctl(NO_NEW_PRIVS, 1, 0, 0, 0)
listener = libc.syscall(
    SECCOMP, SET_FILTER, NEW_LISTENER, struct.pack("HP", len(steps), ctypes.addressof(code))
)
parent = os.getpid()
if os.fork():
    os.execvp(sys.argv[2], sys.argv[2:])
# A death signal would not come from a parent that has become another user.
os.closerange(0, 3)
while os.getppid() == parent:
    if not select.select([listener], [], [], 1)[0]:
        continue
    question = bytearray(80)
    fcntl.ioctl(listener, RECEIVE, question)
    fcntl.ioctl(listener, SEND, question[:8] + struct.pack("qiI", int(sys.argv[1]), 0, 0))
