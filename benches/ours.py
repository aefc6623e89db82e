"""fleetcap as it is deployed: a real Redis, a controller and a worker process for each host."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

from fleet import LARGE, SNAPSHOT, SOURCE, Fleet, Way, Word, listens, unused_port, wait_until

ENROLMENT = """
join_token_file = "../controller/join.token"
recipes_dir = "../recipes"
"""
SWITCH = """
[apm]
is_on = ["test", "-e", "apm.on"]
off = ["rm", "apm.on"]
on = ["touch", "apm.on"]
"""
JOB = f"""
suspends_apm = true
start.run = ["touch", "ROOT/{{host}}/started"]
snapshot.run = ["cp", "ROOT/{{host}}/{SOURCE}", "{{out}}/{SNAPSHOT}"]
stop.run = ["touch", "ROOT/{{host}}/stopped"]
"""
# The peers read the file where it lies, so this recipe links it instead of copying it.
TRANSFER = f'start.run = ["ln", "ROOT/{{host}}/{LARGE}", "{{out}}/{LARGE}"]'


class Fleetcap(Fleet):
    def start(self) -> None:
        root = self.root
        self.binaries = Path(os.environ["FLEETCAP_BINARIES"])
        self.environment["FLEETCAP_CONTEXT"] = str(root / "controller" / "admin.toml")
        # Only the peers' Python needs it. Like an ssh session, a service has no locale.
        del self.environment["LC_ALL"]
        self.redis_port = unused_port()
        self.redis_url = f'redis_url = "redis://127.0.0.1:{self.redis_port}"\n'
        self.port = unused_port()
        listen = f'listen = "127.0.0.1:{self.port}"\n'
        (root / "controller.toml").write_text(f'{listen}{self.redis_url}data_dir = "controller"\n')
        self.start_redis()
        self.start_controller()
        (root / "recipes").mkdir()
        for name, recipe in (("job", JOB), ("transfer", TRANSFER)):
            (root / "recipes" / f"{name}.toml").write_text(recipe.replace("ROOT", str(root)))
        self.start_hosts()
        wait_until("the workers", lambda: self.online() == len(self.hosts))

    def start_redis(self) -> None:
        flags = ["--bind", "127.0.0.1", "--port", str(self.redis_port), "--save", ""]
        flags += ["--maxclients", "30000", "--tcp-backlog", "4096"]
        self.redis = self.daemon(["redis-server", *flags], self.root)
        wait_until("Redis", lambda: listens(self.redis_port))

    def start_controller(self) -> None:
        command: list[Word] = [self.binaries / "fleetcap", "controller", "--config", "controller.toml"]
        self.controller = self.daemon(command, self.root)
        context = self.root / "controller" / "admin.toml"
        wait_until("the controller", lambda: listens(self.port) and context.exists())

    def start_hosts(self) -> None:
        for host in self.hosts:
            (self.root / host / "apm.on").touch()
            self.start_worker(host, ENROLMENT + SWITCH)

    def start_worker(self, host: str, settings: str) -> None:
        (self.root / host / "worker.toml").write_text(f'name = "{host}"{settings}')
        worker: list[Word] = [self.binaries / "fleetcap-worker", "--config", "worker.toml"]
        self.agents.append(self.daemon(worker, self.root / host))

    def cli(self, *words: Word) -> Any:
        return json.loads(self.run(self.binaries / "fleetcap", *words, "--json"))

    def online(self) -> int:
        return sum(host["online"] for host in self.cli("hosts"))

    def capture(self, recipe: str, selector: str, *flags: str) -> None:
        self.last = self.cli("capture", recipe, "--on", selector, "--for", "0s", "--yes", *flags)

    def copy_of(self, host: str, name: str) -> Path:
        step = "snapshot-001" if name == SNAPSHOT else "start"
        job: str = self.last["id"]
        return self.root / "controller" / "artifacts" / job / host / step / name

    def jobs(self) -> dict[str, Way]:
        return {
            "CLI": partial(self.capture, "job", "all"),
            "CLI, --together": partial(self.capture, "job", "all", "--together"),
        }

    def transfers(self) -> dict[str, Way]:
        return {"CLI": partial(self.capture, "transfer", f"name={self.hosts[0]}")}
