"""Has a thread in each kind of wait. It prints its server's port, and ends when its input closes."""

import os
import queue
import socket
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor


def acquire_lock(lock):
    with lock:
        pass


def acquire_permit():
    threading.Semaphore(0).acquire()


def get_result():
    Future().result()


def wait_for_job():
    queue.Queue().get()


def wait_for_simple_job():
    queue.SimpleQueue().get()


def sleep_forever():
    time.sleep(3600)


def read_response(connection):
    connection.recv(1)


def read_request(connection):
    connection.recv(1)


def 计算():
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        sum(range(10_000))


def run_jobs():
    while True:
        计算()
        time.sleep(0.03)


held_lock = threading.Lock()
held_lock.acquire()
server = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(server.getsockname(), timeout=3600)
pool = ThreadPoolExecutor(1)
pool.submit(int).result()
for function, *arguments in [
    (acquire_lock, held_lock),
    (acquire_permit,),
    (get_result,),
    (wait_for_job,),
    (wait_for_simple_job,),
    (sleep_forever,),
    (read_response, client),
    (read_request, server.accept()[0]),
    (run_jobs,),
]:
    threading.Thread(target=function, args=arguments).start()
print("ready", server.getsockname()[1], flush=True)
sys.stdin.read()
os._exit(0)
