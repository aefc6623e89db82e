"""Uses a known CPU time on each of three threads, once the file `start` exists, and reports it.

It has 300 more threads that only wait, and a child process for each program in the arguments.
"""

import os
import subprocess
import sys
import threading
import time


def use_cpu(milliseconds):
    while time.thread_time() * 1000 < milliseconds:
        pass
    os.write(1, f"thread {threading.get_native_id()} {time.thread_time_ns()}\n".encode())
    threading.Event().wait()


for _ in range(300):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print("ready", flush=True)
while not os.path.exists("start"):
    time.sleep(0.01)
children = [subprocess.Popen([program, "600"]) for program in sys.argv[1:]]
subprocess.run([sys.argv[1], "invalid"], stderr=subprocess.DEVNULL, check=False)
for milliseconds in (25, 75, 225):
    threading.Thread(target=use_cpu, args=(milliseconds,), daemon=True).start()
sys.stdin.read()
