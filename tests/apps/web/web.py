"""Burns some CPU in one function. It ends when its input closes."""

import sys
import threading
import time


def burn_cpu() -> None:
    end, total = time.monotonic() + 0.04, 1
    while time.monotonic() < end:
        total = total * 31 % 1_000_003


def work() -> None:
    while True:
        burn_cpu()
        time.sleep(0.06)


threading.Thread(target=work, daemon=True).start()
print("ready", flush=True)
sys.stdin.read()
