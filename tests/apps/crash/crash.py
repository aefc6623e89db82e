"""Crashes in the way that the first argument names, once the file `trigger` exists."""

import ctypes
import faulthandler
import os
import sys
import time
import traceback


def post_invoice(mode):
    if mode == "segfault":
        ctypes.string_at(0)
    blocks = []
    while mode == "allocate" and len(blocks) < 256:
        blocks.append(b"x" * (1 << 20))
    if mode == "leak":
        raise ConnectionError(f"cannot connect with {os.environ['DATABASE']}")
    raise LookupError("the invoice is closed")  # hunter2


def log_handled_error():
    try:
        int("hunter2")
    except ValueError:
        traceback.print_exc()


faulthandler.enable()
print("ready", flush=True)
while not os.path.exists("trigger"):
    time.sleep(0.01)
log_handled_error()
if sys.argv[1] == "exit":
    print("closing\n" * 10, file=sys.stderr)
    sys.exit(7)
post_invoice(sys.argv[1])
