"""A Windows server under Wine, whose IIS and tools are stand-ins.

    machine.py TEMPLATE PREFIX PWSH

Programs reach it through relay.c. A test sends a line of JSON, [METHOD, ARGUMENTS...], which calls
a method of Machine. Its port is in C:\\machine.port.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import traceback
from pathlib import Path

from common import Process, Refusal, block, need
from iis import MACHINE, SERVICES, Iis
from tools import IntelliTrace, PerfView, VsPerf

HERE = Path(__file__).parent
MODULE = "Microsoft.VisualStudio.IntelliTrace.PowerShell.dll"
PROGRAMS = r"""
    windows\system32\inetsrv\appcmd windows\system32\inetsrv\w3wp windows\system32\icacls
    windows\system32\logman windows\system32\shutdown windows\system32\WindowsPowerShell\v1.0\powershell
    tools\was tools\orders tools\hook tools\perfview\PerfView tools\intellitrace\IntelliTraceSC
    tools\vsperf\x64\VSPerfCmd tools\vsperf\x64\VSPerfMon tools\vsperf\x64\clrenv
"""
DAEMONS = ["was", "w3wp", "vsperfmon", "orders"]
READS = ("appcmd list", "logman query", "cmdlet status")


class Machine:
    def __init__(self, template, prefix, pwsh, port):
        self.prefix, self.pwsh, self.port = prefix, pwsh, port
        self.lock = threading.Condition(threading.Lock())
        self.processes, self.calls, self.bugs, self.grants = [], [], [], []
        self.faults, self.stuck, self.reboot_asked = {}, None, False
        self.iis = Iis(self)
        self.intellitrace, self.perfview, self.vsperf = IntelliTrace(self), PerfView(self), VsPerf(self)
        subprocess.run(["cp", "-as", template, prefix], check=True)
        (prefix / "dosdevices/c:").unlink()
        (prefix / "dosdevices/c:").symlink_to("../drive_c")
        for file in prefix.glob("*.reg"):
            file.unlink()
            shutil.copy(template / file.name, file)
        for program in PROGRAMS.split():
            self.write(rf"C:\{program}.exe", (template / "relay.exe").read_bytes())
        self.write(r"C:\tools\vsperf\x64\VSPerfClrEnv.cmd", b'@"%~dp0clrenv.exe" %*\r\n')
        self.write(rf"C:\tools\intellitrace\{MODULE}", b"")
        self.write(r"C:\tools\intellitrace\collection_plan.ASP.NET.default.xml", (HERE / "collection_plan.xml").read_bytes())
        self.write(r"C:\windows\system32\inetsrv\config\redirection.config", b"<configuration/>")
        self.write(r"C:\machine.port", str(port).encode())

    def unix(self, path):
        assert path[:3] == "C:\\", f"{path} is not a full path"
        return self.prefix / "drive_c" / path[3:].replace("\\", "/").replace("System32", "system32")

    def write(self, path, content):
        self.unix(path).parent.mkdir(parents=True, exist_ok=True)
        self.unix(path).unlink(missing_ok=True)
        self.unix(path).write_bytes(content)

    @contextlib.contextmanager
    def unlocked(self):
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()

    def find(self, condition):
        found = self.lock.wait_for(lambda: [own for own in self.processes if condition(own)], 100)
        return found[0]

    # What the stand-ins do to Windows

    def spawn(self, path, variables, parent=None):
        known = list(self.processes)
        (pid,) = (parent or self.was).ask("spawn", path, block(variables))
        need(pid != "0", f"cannot start {path}")
        return self.find(lambda process: process.pid == int(pid) and process not in known)

    def end(self, process):
        process.send("exit", 0, "")
        self.was.ask("wait", process.pid)
        self.processes.remove(process)

    def values(self, key):
        words = self.was.ask("values", key)
        return {name: [kind, value] for name, kind, value in zip(words[::3], words[1::3], words[2::3])}

    def variables(self, key):
        return {name.upper(): value.rstrip("\0") for name, (_, value) in self.values(key).items()}

    def set(self, key, name, value, kind=1):
        assert self.was.ask("set", key, name, kind, value + "\0") == ["0"], f"cannot write {key}"

    def delete(self, key, name):
        self.was.ask("delete", key, name)

    def rights(self, sid, path):
        own = [rights for folder, who, rights in self.grants if who == sid and f"{path}\\".startswith(f"{folder}\\")]
        return own[-1] if own else None

    # What tests call

    def boot(self):
        self.server = subprocess.Popen(["wineserver", "--foreground", "--persistent"])
        stat = self.prefix.stat()
        pattern = f"server-{stat.st_dev:x}-{stat.st_ino:x}"
        while not os.readlink(f"/proc/{self.server.pid}/cwd").endswith(pattern) or not os.path.exists(f"/proc/{self.server.pid}/cwd/socket"):
            self.lock.wait(0.02)
        self.starter = subprocess.Popen(["wine", r"C:\tools\was.exe"], stdin=subprocess.DEVNULL)
        self.was = self.find(lambda process: process.name == "was")
        self.iis.boot()

    def power_off(self):
        """Every process ends with no notice. The registry is saved, but for its volatile keys."""
        self.server.send_signal(signal.SIGINT)
        with self.unlocked():
            self.server.wait()
            self.starter.wait()
        self.processes, self.perfview.sessions, self.reboot_asked = [], {}, False
        # The worker service starts before IIS does, and must not be given the previous boot's pids.
        self.iis.workers, self.intellitrace.trace_handles = {}, {}

    def install_agent(self, lines):
        for service in SERVICES:
            self.set(service, "Environment", "".join(f"{line}\0" for line in lines), kind=7)
        self.iis.boot()

    def add_pool(self, name, settings):
        self.iis.add(name, settings)

    def set_default_variables(self, variables):
        self.iis.default_variables = variables
        self.iis.save()

    def set_pool_variable(self, pool, name, value):
        self.iis.pools[pool]["variables"][name] = value
        self.iis.save()

    def keep_empty_elements(self):
        self.iis.keeps_empty_elements = True

    def set_perfview_trace(self, path):
        self.perfview.trace = path and Path(path)

    def set_unsupported_vsperf_option(self, option):
        self.vsperf.unsupported_option = option

    def start_app(self, name):
        return self.spawn(rf"C:\tools\{name}.exe", {}).pid

    def use_collector(self, profiler):
        self.intellitrace.profiler = profiler

    def fault(self, call, kind):
        """`fail` refuses every such call. `hang` does the next one, and then never returns."""
        self.faults = {call: kind} if kind else {}
        self.stuck, self.calls, self.iis.recycles = None, [], {}

    def state(self):
        """All that a capture must leave as it was."""
        keys = [MACHINE, *SERVICES, r"HKLM\SOFTWARE\fleetcap\Undo", *map(self.iis.user_key, self.iis.pools)]
        return {
            "pools": self.iis.pools,
            "registry": {key: self.values(key) for key in keys},
            "profilers": {name: self.iis.profiler(name) for name in self.iis.pools},
            "sessions": list(self.perfview.sessions),
            "processes": sorted(process.name for process in self.processes),
            "lasting grants": [grant for grant in self.grants if "captures" not in grant[0]],
            "bugs": self.bugs,
        }

    def events(self):
        workers = {name: process.pid for name, process in self.iis.workers.items()}
        return {"calls": self.calls, "stuck": self.stuck, "recycles": self.iis.recycles, "workers": workers,
                "reboot_asked": self.reboot_asked, "launched": bool(self.intellitrace.launched)}

    def cmdlet(self, module, verb, *words):
        return self.call(f"cmdlet {verb}", lambda: self.intellitrace.cmdlet(module, verb, *words))

    # What programs call

    def call(self, name, act):
        """A call is also known by its number among those that change something."""
        names = [name]
        if not name.startswith(READS):
            names.append(str(len(self.calls)))
            self.calls.append(name)
        need("fail" not in map(self.faults.get, names), "The stand-in was told to fail", 7)
        try:
            return act()
        finally:
            if "hang" in map(self.faults.get, names):
                self.faults, self.stuck = {}, name
                self.lock.wait_for(lambda: False)

    def run(self, process):
        words = process.words
        if process.name == "powershell":
            return self.powershell(process)
        verb = {"perfview": [word for word in words if word[0] != "/"], "icacls": ["grant"]}.get(process.name, words)
        act = {
            "appcmd": lambda: self.iis.appcmd(*words),
            "icacls": lambda: self.icacls(*words),
            "shutdown": lambda: self.shutdown(*words),
            "hook": lambda: self.hook(process, *words),
            "intellitracesc": lambda: self.intellitrace.console(process, *words),
            "perfview": lambda: self.perfview.run(process, *words),
            "logman": lambda: self.perfview.logman(*words),
            "clrenv": lambda: self.vsperf.clrenv(*words),
            "vsperfcmd": lambda: self.vsperf.command(process, *words),
        }[process.name]
        return self.call(f"{process.name} {verb[0].split(':')[0]}", act)

    def hook(self, process, verb, *words):
        """A step of a host's own recipe."""
        if verb == "spawn":
            self.spawn(r"C:\tools\orders.exe", process.variables, parent=process)
        elif verb == "echo":
            self.unix(process.variables["FLEETCAP_OUT"] + r"\echo.json").write_text(json.dumps([words, process.variables]))

    def icacls(self, folder, verb, grant, quiet):
        assert (verb, quiet, grant[0]) == ("/grant", "/Q", "*")
        need(self.unix(folder).is_dir(), "The system cannot find the file specified.", 2)
        self.grants.append([folder, *grant[1:].split(":(OI)(CI)")])

    def shutdown(self, verb, *words):
        assert verb == "/a" or (verb, words[0]) == ("/r", "/t") and int(words[1]) > 0
        need(self.reboot_asked == (verb == "/a"), "", 1116 if verb == "/a" else 1190)
        self.reboot_asked = verb == "/r"

    def powershell(self, process):
        """Real PowerShell runs the script, with only the paths that it opens translated."""
        *options, script = process.words
        assert options == ["-NoProfile", "-NonInteractive", "-ExecutionPolicy", "Bypass", "-File"]
        assert self.unix(script).read_bytes().isascii(), "Windows PowerShell would read it as ANSI"
        variables = {name: value for name, value in process.variables.items() if name.startswith("FLEETCAP_")}
        module = variables["FLEETCAP_MODULE"]
        variables |= {
            "FLEETCAP_MODULE": HERE / "IntelliTrace.psm1" if self.unix(module).exists() else module,
            "FLEETCAP_STATUS": self.unix(variables["FLEETCAP_STATUS"]),
            "MODULE_ON_WINDOWS": module,
            "MACHINE_PORT": str(self.port),
            "POWERSHELL_TELEMETRY_OPTOUT": "1",
            "POWERSHELL_UPDATECHECK": "Off",
        }
        with self.unlocked():
            shell = subprocess.Popen([self.pwsh, *options, self.unix(script)], env=os.environ | variables, text=True,
                                     stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            threading.Thread(target=lambda: (process.wait_until_gone(), shell.kill()), daemon=True).start()
            printed, _ = shell.communicate()
        need(shell.returncode == 0, printed, shell.returncode)
        return printed

    def answer(self, act):
        """Returns an exit code, and a value or an error's text."""
        try:
            return 0, act()
        except Refusal as refusal:
            return refusal.code, str(refusal)
        except ConnectionError:
            return 1, "the process has gone"
        except Exception:
            self.bugs.append(traceback.format_exc())
            print(self.bugs[-1], flush=True)
            return 87, self.bugs[-1]


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            self.serve_test() if self.rfile.peek(1)[:1] == b"[" else self.serve_program()

    def serve_test(self):
        method, *arguments = json.loads(self.rfile.readline())
        with machine.lock:
            code, value = machine.answer(lambda: getattr(machine, method)(*arguments))
            self.wfile.write(json.dumps({"error" if code else "value": value}).encode() + b"\n")

    def serve_program(self):
        process = Process(self.request, self.rfile)
        with machine.lock:
            if process.name not in DAEMONS:
                code, printed = machine.answer(lambda: machine.run(process))
                process.send("exit", code, printed or "")
            else:
                machine.processes.append(process)
                machine.lock.notify_all()
        # The first process is the one through which the machine acts, so its answers are not ours to read.
        threading.Event().wait() if process.name == "was" else process.wait_until_gone()
        with machine.lock:
            if process in machine.processes:
                machine.processes.remove(process)


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.request_queue_size = 64
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
    machine = Machine(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], server.server_address[1])
    server.serve_forever()
