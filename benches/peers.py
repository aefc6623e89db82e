"""The tools that SREs use today, each set up to be as quick as it can be."""

import getpass
import json
import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

from fleet import LARGE, SCRIPT, SNAPSHOT, Fleet, Way, listens, unused_port, wait_until


class Ssh(Fleet):
    """A shell loop over connections that are already open, with one call for each host."""

    def start(self) -> None:
        root, port = self.root, unused_port()
        for key in ("server", "client"):
            self.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        server = {
            "ListenAddress": f"127.0.0.1:{port}",
            "HostKey": root / "server",
            "AuthorizedKeysFile": root / "client.pub",
            "AuthenticationMethods": "publickey",
            "PidFile": "none",
            "StrictModes": "no",
            "UsePAM": "no",
            "MaxStartups": 1000,
            "SetEnv": f"HOME={root}",
            "Subsystem": "sftp internal-sftp",
        }
        client = {
            "HostName": "127.0.0.1",
            "Port": port,
            "IdentityFile": root / "client",
            "UserKnownHostsFile": root / "known_hosts",
            "StrictHostKeyChecking": "accept-new",
            "ControlPath": root / "%n.socket",
            "Ciphers": "aes128-gcm@openssh.com",
            "BatchMode": "yes",
        }
        for name, settings in (("sshd.conf", server), ("ssh.conf", client)):
            (root / name).write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self.agents = [self.daemon(["/usr/sbin/sshd", "-De", "-f", root / "sshd.conf"], root)]
        wait_until("sshd", lambda: listens(port))
        for host in self.hosts:
            self.daemon(["ssh", "-F", "ssh.conf", "-MN", host], root)
            wait_until("a connection", (root / f"{host}.socket").exists)

    def jobs(self) -> dict[str, Way]:
        # The checksum comes back on stderr and the file on stdout, so one call does it all.
        remote = f'"cd {self.root}/$h && {{ {SCRIPT}; }} >&2 && cat {SNAPSHOT}"'
        call = f"ssh -F ssh.conf $h {remote} >fetched/$h/{SNAPSHOT}"
        loop = f"for h in {' '.join(self.hosts)}; do {call} & done; wait"
        return {"loop": partial(self.run, "sh", "-c", loop)}

    def transfers(self) -> dict[str, Way]:
        host = self.hosts[0]
        cat = f"ssh -F ssh.conf {host} cat {self.root / host / LARGE} >{self.copy_of(host, LARGE)}"
        return {"cat, unverified": partial(self.run, "sh", "-c", cat)}


class Ansible(Ssh):
    """One `raw` task and a `fetch`, with a fork for each host, over open connections."""

    def start(self) -> None:
        super().start()
        (self.root / "hosts.ini").write_text("\n".join(self.hosts))
        self.environment |= {
            "ANSIBLE_INVENTORY": "hosts.ini",
            "ANSIBLE_FORKS": str(len(self.hosts)),
            "ANSIBLE_TIMEOUT": "120",
            "ANSIBLE_PIPELINING": "true",
            "ANSIBLE_SSH_USETTY": "false",
            "ANSIBLE_SSH_ARGS": f"-F {self.root}/ssh.conf",
            "ANSIBLE_PYTHON_INTERPRETER": sys.executable,
            "ANSIBLE_REMOTE_TMP": f"{self.root}/remote",
        }

    def playbook(self, hosts: str, script: str | None, name: str) -> Way:
        host = "{{ inventory_hostname }}"
        paths = {"src": f"{self.root}/{host}/{name}", "dest": str(self.copy_of(host, name))}
        tasks: list[object] = [{"raw": f"cd {self.root}/{host} && {script}"}] if script else []
        play = {"hosts": hosts, "gather_facts": False, "tasks": [*tasks, {"fetch": paths | {"flat": "yes"}}]}
        (self.root / f"{name}.yml").write_text(json.dumps([play]))
        return partial(self.run, "ansible-playbook", f"{name}.yml")

    def jobs(self) -> dict[str, Way]:
        return {"playbook": self.playbook("all", SCRIPT, SNAPSHOT)}

    def transfers(self) -> dict[str, Way]:
        return {"fetch": self.playbook(self.hosts[0], None, LARGE)}


class Salt(Fleet):
    """Minions that use threads instead of forks, and one compound job that also pushes the file."""

    def start(self) -> None:
        self.master = self.root / "master"
        self.master.mkdir()
        publish, returns = unused_port(), unused_port()
        master = {"ret_port": returns, "auto_accept": True, "file_recv": True, "file_recv_max_size": 1024}
        self.launch("master", self.master, publish, master)
        wait_until("the master", lambda: listens(returns))
        for host in self.hosts:
            minion = {
                "id": host,
                "master": "127.0.0.1",
                "master_port": returns,
                "multiprocessing": False,
                "mine_enabled": False,
                "file_buffer_size": 4 << 20,
                "acceptance_wait_time": 1,
                "auth_timeout": 120,
            }
            self.agents.append(self.launch("minion", self.root / host, publish, minion))
        accepted = self.master / "pki" / "minions"
        wait_until("the keys", lambda: all((accepted / host).exists() for host in self.hosts))
        ping = partial(self.run, *self.salt(self.hosts, 5 + len(self.hosts) // 2), "test.ping", check=False)
        wait_until("the minions", lambda: ping().count("true") == len(self.hosts))

    def launch(self, role: str, folder: Path, publish: int, own: dict[str, object] | dict[str, int]) -> int:
        # Left on, the last three would look up names and addresses outside this machine.
        settings = {
            **own,
            "root_dir": str(folder),
            "user": getpass.getuser(),
            "interface": "127.0.0.1",
            "publish_port": publish,
            "pki_dir": "pki",
            "cachedir": "cache",
            "sock_dir": "sockets",
            "enable_gpu_grains": False,
            "ipv6": False,
            "enable_fqdns_grains": False,
            "metadata_server_grains": False,
        }
        (folder / role).write_text(json.dumps(settings))
        flags = ["--disable-keepalive"] if role == "minion" else []
        return self.daemon([f"salt-{role}", "-c", folder, *flags], folder)

    def salt(self, hosts: list[str], patience: int = 120) -> list[str]:
        return ["salt", "-c", str(self.master), "-t", str(patience), "--out=json", "-L", ",".join(hosts)]

    def copy_of(self, host: str, name: str) -> Path:
        return self.master / "cache/minions" / host / "files" / self.root.relative_to("/") / host / name

    def jobs(self) -> dict[str, Way]:
        # Each minion's working folder is its host's.
        script, snapshot = f"cd /proc/$PPID/cwd && {SCRIPT}", f"/proc/self/cwd/{SNAPSHOT}"
        client = import_module("salt.client").LocalClient(str(self.master / "master"))
        call = (self.hosts, ["cmd.run", "cp.push"], [[script], [snapshot]])
        return {
            "CLI": partial(self.run, *self.salt(self.hosts), "cmd.run,cp.push", script, ",", snapshot),
            "Python API": partial(client.cmd, *call, tgt_type="list", timeout=120),
        }

    def transfers(self) -> dict[str, Way]:
        return {"cp.push": partial(self.run, *self.salt(self.hosts[:1]), "cp.push", f"/proc/self/cwd/{LARGE}")}
