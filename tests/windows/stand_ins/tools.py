"""IntelliTrace, PerfView and VSPerf. Each keeps state, and refuses what the real one refuses."""

import json
import shutil
import zipfile
from xml.etree import ElementTree

from common import flags, need
from iis import MACHINE

VERSION_14 = "{AAAAAA70-DFED-4CB4-A1D6-920F51E9674A}"
SAMPLER = "{00000000-0000-0000-0000-00000000F00D}"


class IntelliTrace:
    """A trace holds the plan that it was made with."""

    def __init__(self, machine):
        self.machine, self.iis = machine, machine.iis
        self.profiler = VERSION_14
        self.files = {}
        self.trace_handles = {}
        self.checkpoints = 0
        self.launched = None

    def setting(self, pool):
        text = self.machine.variables(self.iis.user_key(pool)).get("VSLOGGER_CPLAN_POOL_0")
        return text and json.loads(text)

    def read_plan(self, path):
        need(self.machine.unix(path).is_file(), "VSLG4009: no such plan")
        root = ElementTree.parse(self.machine.unix(path)).getroot()
        need(root.tag == "{urn:schemas-microsoft-com:visualstudio:tracelog}CollectionPlan", "VSLG4000")
        return self.machine.unix(path).read_text()

    def process_started(self, pool, process):
        setting = self.setting(pool)
        if setting and self.iis.profiler(pool) == [self.profiler, setting["library"]]:
            self.files[process] = rf"{setting['folder']}\w3wp_{process.pid:08x}_270105_120000.iTrace"
            self.machine.unix(self.files[process]).write_text(self.read_plan(setting["plan"]))
            (self.trace_handles[process],) = self.machine.was.ask("lock", self.files[process])
            assert self.trace_handles[process] != "-1", "cannot open the trace file"

    def unlock_trace(self, process):
        """A trace file cannot be renamed until its process has exited."""
        if handle := self.trace_handles.pop(process, None):
            self.machine.was.ask("close", handle)

    def cmdlet(self, module, verb, pool, plan=None, folder=None):
        need(pool in self.iis.pools, f"There is no application pool {pool}")
        setting, process = self.setting(pool), self.iis.workers.get(pool)
        if verb == "status":
            # The properties of IntelliTraceCollectionStatus in collector 14.0.24720.
            return {
                "ApplicationPool": pool,
                "ProcessId": process and process.pid,
                "ProcessStartTime": process and "2027-01-05T12:00:00",
                "CollectionPlanPath": setting and setting["plan"],
                "OutputPath": setting and setting["folder"],
            }
        need(bool(setting) != (verb == "start"), f"The pool is {'already' if setting else 'not'} traced")
        if verb == "start":
            self.start(module.rsplit("\\", 1)[0], pool, plan, folder)
        elif verb == "stop":
            for name in self.machine.variables(self.iis.user_key(pool)):
                if name.startswith(("COR_", "VSLOGGER")):
                    self.machine.delete(self.iis.user_key(pool), name)
            self.iis.recycle(pool)
        elif process in self.files:
            self.checkpoints += 1
            live = self.machine.unix(self.files[process])
            live.with_name(f"{live.stem}_270105_{self.checkpoints:06}.itrace").write_text(live.read_text())

    def start(self, collector, pool, plan, folder):
        need(self.iis.pools[pool]["state"] == "Started", "The pool is stopped")
        self.read_plan(plan)
        for path, rights in [(collector, ["RX", "F"]), (plan, ["R", "RX", "F"]), (folder, ["F"])]:
            need(self.machine.rights(self.iis.sid(pool), path) in rights, f"The pool has no rights to {path}")
        has = self.iis.variables(pool)
        other = has.get("COR_PROFILER") not in [None, VERSION_14, self.profiler]
        need(not other, "Another profiler was found on the pool")
        library = rf"{collector}\x64\Microsoft.IntelliTrace.Profiler.14.0.0.SC.dll"
        variables = {
            "VSLOGGER_CPLAN_POOL_0": json.dumps({"plan": plan, "folder": folder, "library": library}),
            "COR_ENABLE_PROFILING": "1",
            "COR_PROFILER": self.profiler,
            "COR_PROFILER_PATH": library,
        }
        for name, value in variables.items():
            self.machine.set(self.iis.user_key(pool), name, value)
        self.iis.pools[pool]["attributes"]["processModel.loadUserProfile"] = "true"
        self.iis.save()
        self.iis.recycle(pool)

    def console(self, process, verb, *words):
        if verb == "copy":
            need(self.launched, "VSLG1005: the logger is not running")
            self.machine.unix(flags(words, "f")["f"][0]).write_text(self.launched)
            return
        assert verb == "launch"
        need(not self.launched, "VSLG1006: the logger is already running")
        given = flags(words[:-1], "cp f")
        plan = self.read_plan(given["cp"][0])
        process.ask("keys")
        self.machine.spawn(words[-1], process.variables, parent=process)
        self.launched = plan
        try:
            with self.machine.unlocked():
                need(process.receive() == ["0"], "Ctrl+Break has corrupted the log")
            self.machine.unix(given["f"][0]).write_text(plan)
        finally:
            self.launched = None


class PerfView:
    """A trace holds the flags that it began with, and its marks, unless a test supplies a trace."""

    ENDINGS = ["", "Kernel"]
    VERSION_SESSION = "PerfView-DotNetVersionLogger-Session"

    def __init__(self, machine):
        self.machine = machine
        self.sessions = {}
        self.trace = None

    def run(self, process, *words):
        assert words[0].startswith("/LogFile="), "it would open a window"
        options = [word for word in words if word[0] in "/-"]
        verb, *text = [word for word in words if word not in options]
        given = flags(options, "logfile accepteula sessionname datafile circularmb threadtime providers "
                               "merge zip rundowntimeout lowpriority disabledotnetversionlogging")
        need("accepteula" in given, "", -3)
        assert "captures" in process.variables["TEMP"] and "captures" in process.variables["PERFVIEW_APPDATA"]
        self.machine.unix(given["logfile"][0]).write_text(f"PerfView did {verb}")
        (name,) = given["sessionname"]
        if verb == "mark":
            for file, _ in [self.sessions[name]] if name in self.sessions else []:
                file.write_text(f"{file.read_text()}\nmark {text[0]}")
            return
        file = self.machine.unix(given["datafile"][0])
        if verb == "start":
            assert "circularmb" in given and name not in self.sessions
            file.write_text(" ".join(options[3:]))
            file.with_suffix(".kernel.etl").write_text("\nkernel")
            self.sessions |= {name + ending: (file, given.get("providers")) for ending in self.ENDINGS}
        elif verb == "stop":
            need(name in self.sessions, "")
            assert self.sessions[name] == (file, given.get("providers")), "a stop must repeat its start"
            assert given["merge"] == given["zip"] == ["false"], "the stop would merge"
            for ending in self.ENDINGS:
                del self.sessions[name + ending]
            logs_versions = "disabledotnetversionlogging" not in given
            if logs_versions:
                # This replaces any other PerfView's session of that name.
                self.sessions[self.VERSION_SESSION] = (None, None)
            self.sessions[name + "Rundown"] = (file, None)
            self.machine.call("perfview rundown", lambda: file.with_suffix(".clrRundown.etl").write_text("\nrundown"))
            del self.sessions[name + "Rundown"]
            if logs_versions:
                del self.sessions[self.VERSION_SESSION]
        else:
            assert verb == "merge" and not any(session.startswith(name) for session in self.sessions)
            self.merge(file, given["zip"] == ["true"])

    def merge(self, file, zipped):
        need(file.exists(), "")
        parts = [file, *sorted(file.parent.glob(f"{file.stem}.*.etl"))]
        merged = "".join(part.read_text() for part in parts)
        for part in parts:
            part.unlink()
        if zipped and self.trace and zipfile.is_zipfile(self.trace):
            shutil.copyfile(self.trace, f"{file}.zip")
        elif zipped:
            with zipfile.ZipFile(f"{file}.zip", "w") as archive:
                archive.writestr(file.name, self.trace.read_bytes() if self.trace else merged)
        else:
            file.write_text(merged)

    def logman(self, verb, name, ets):
        assert verb in ["query", "stop"] and ets == "-ets" and name.startswith("fleetcap-")
        need(name in self.sessions, "Data Collector Set was not found.", -2144337918)
        if verb == "stop":
            del self.sessions[name]


class VsPerf:
    """Its file holds the commands that it got, and is whole only after a shutdown."""

    OWN = ["COR_ENABLE_PROFILING", "COR_PROFILER", "COR_GC_PROFILING", "COR_LINE_PROFILING"]

    def __init__(self, machine):
        self.machine, self.iis = machine, machine.iis
        self.monitor = None
        # Sampling is unsupported from Windows Server 2012 on. No source says which option fails.
        self.unsupported_option = "start"

    def clrenv(self, *words):
        given = flags(words, "globalsamplegc globalsamplegclife samplelineoff globaloff")
        assert len(given.keys() - {"samplelineoff"}) == 1
        values = ["1", SAMPLER, str(1 + ("globalsamplegclife" in given)), str(int("samplelineoff" not in given))]
        for name, value in zip(self.OWN, values):
            self.machine.delete(MACHINE, name) if "globaloff" in given else self.machine.set(MACHINE, name, value)

    def is_on(self):
        return self.monitor in self.machine.processes

    def command(self, process, *words):
        given = flags(words, "start output user waitstart wincounter automark events crosssession attach "
                             "targetclr detach shutdown globalon globaloff processon processoff mark")
        need(self.unsupported_option not in given, "Sampling is not supported on this version of Windows")
        need(self.is_on() != ("start" in given), f"The monitor is {'already' if self.is_on() else 'not'} running")
        if "start" in given:
            assert given["waitstart"][0], "it would wait for ever"
            need("wincounter" in given or "automark" not in given, "/automark needs /wincounter")
            self.options, self.attached, self.file = given, [], self.machine.unix(given["output"][0])
            self.file.write_text("")
            if "events" in given:
                self.file.with_suffix(".etl").write_text("events")
            self.monitor = self.machine.spawn(r"C:\tools\vsperf\x64\VSPerfMon.exe", process.variables, parent=process)
        elif "attach" in given and "user" not in self.options:
            # Without /user, only a process of the monitor's own account can connect.
            need(all(given["attach"] != [str(own.pid)] for own in self.iis.workers.values()), "Access is denied")
            need(self.machine.was.ask("is_running", given["attach"][0]) == ["1"], "No such process")
            self.attached = given["attach"]
        elif "attach" in given:
            need("crosssession" in given and "crosssession" in self.options, "It is in another session")
            (pool,) = [name for name, own in self.iis.workers.items() if given["attach"] == [str(own.pid)]]
            need(self.options["user"] == [rf"IIS APPPOOL\{pool}"], "Access is denied")
            has = self.iis.workers[pool].variables
            need(self.iis.profiler(pool) == [SAMPLER, ""] and "COR_GC_PROFILING" in has, "It has another profiler")
            self.attached = given["attach"]
            words += tuple(f"{name}={has[name]}" for name in self.OWN[2:])
        elif "detach" in given:
            need(("crosssession" in given) == ("crosssession" in self.options), "It is in another session")
            self.attached = []
        else:
            assert len(words) == 1, "one option for each call"
            need(all(given.get(key, self.attached) == self.attached for key in ["processon", "processoff"]), "No such process")
            if "shutdown" in given:
                assert given["shutdown"][0], "it could hang"
                if self.attached:
                    return
                self.machine.end(self.monitor)
        self.file.write_text(f"{self.file.read_text()}{' '.join(words)}\n")
