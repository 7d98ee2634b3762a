"""Separate hosts on this machine, made of Linux namespaces. It takes root.

Each has its own address, processes and disk, and sees the rest of the machine's files read-only. They are joined by a
bridge in a namespace of its own, so there is no route to this machine or beyond it.
"""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.helpers import BIN, ROOT

NAMESPACES = ("--net", "--mount", "--uts", "--ipc", "--pid")


def start_holder(cleanup, *unshare, setup=""):
    """A shell in new namespaces. It ends, and they with it, when this process does."""
    line = ["unshare", *unshare, "--fork", "--kill-child", "sh", "-ec", f"{setup}\necho ready; cat >/dev/null; exit"]
    holder = cleanup.enter_context(subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
    assert holder.stdout.readline() == b"ready\n"
    return psutil.Process(holder.pid).children()[0]


class Network(ExitStack):
    def __init__(self, names, logs):
        super().__init__()
        self.addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        self.logs = logs
        self._switch = start_holder(self, "--net")
        self.on_switch("ip link add bridge0 type bridge; ip link set bridge0 up")

    def on_switch(self, script):
        subprocess.run(["nsenter", "--target", str(self._switch.pid), "--net", "sh", "-ec", script], check=True)


class Host:
    def __init__(self, network, name, environment, folders=()):
        """It sees these `folders` and the libraries, even if they lie in the project's folder or under /tmp."""
        self.name, self.address, self._network = name, network.addresses[name], network
        self._no_routes_at_death = None
        own = {"HOME": "/tmp/home", "LANG": "C.UTF-8", "PATH": f"{BIN}:{os.environ['PATH']}"}
        self.environment = own | {name: os.environ[name] for name in ("JAVA_HOME",) if name in os.environ} | environment
        setup = self._setup(folders)
        self._first = start_holder(network, *NAMESPACES, "--mount-proc", setup=setup)
        network.on_switch(
            f"ip link add {name} type veth peer name eth0 netns {self._first.pid}; ip link set {name} master bridge0 up"
        )
        no_ipv6 = "echo 1 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6"
        self.run("sh", "-ec", f"{no_ipv6}; ip address add {self.address}/24 dev eth0; ip link set eth0 up")

    def _setup(self, folders):
        shown = [shlex.quote(str(path)) for path in (*folders, sys.prefix)]
        names = "".join(f"{address} {name}\n" for name, address in self._network.addresses.items())
        project = shlex.quote(str(ROOT))
        return "\n".join(
            [
                f"hostname {self.name}; ip link set lo up; mount -t tmpfs disk /mnt; cd /mnt",
                *(f"mkdir {number}; mount --bind {path} {number}" for number, path in enumerate(shown)),
                f"for place in {project} /tmp /dev/shm; do mount -t tmpfs disk $place; done; mkdir /tmp/home",
                *(
                    f"mkdir -p {path}; mount --bind {number} {path}; mount -o remount,bind,ro {path}"
                    for number, path in enumerate(shown)
                ),
                f"printf '127.0.0.1 localhost\n{names}' > hosts; mount --bind hosts /etc/hosts",
                "printf 'passwd: files\ngroup: files\nhosts: files\n' > names; mount --bind names /etc/nsswitch.conf",
                "mount -o remount,bind,ro /",
            ]
        )

    def _line(self, command):
        inside = ["sh", "-c", 'cd /tmp; exec "$@"', "sh", *map(str, command)]
        return ["nsenter", "--target", str(self._first.pid), *NAMESPACES, *inside]

    def run(self, *command, status=0, input=b"", **environment):
        done = subprocess.run(
            self._line(command), env=self.environment | environment, input=input, capture_output=True, timeout=500
        )
        assert done.returncode == status, done.stdout[-2000:].decode() + done.stderr[-6000:].decode()
        return done

    def start(self, label, *command):
        """In the background. Returns the process, and the file that it prints to."""
        log = self._network.logs / f"{self.name}-{label}.log"
        with log.open("w") as said:
            process = subprocess.Popen(self._line(command), env=self.environment, stdout=said, stderr=said)
        self._network.callback(process.wait)
        self._network.callback(self.kill)
        return process, log

    def write(self, path, content):
        self.run("sh", "-c", 'mkdir -p "$(dirname "$0")"; cat > "$0"', path, input=content)

    def is_running(self, words):
        """Whether one of its processes has these words in its command line."""
        own = os.readlink(f"/proc/{self._first.pid}/ns/pid")
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if words in " ".join(process.cmdline()) and os.readlink(f"/proc/{process.pid}/ns/pid") == own:
                    return True
        return False

    def set_link(self, state):
        """At the switch's end, as if a cable were pulled or put back."""
        self._network.on_switch(f"ip link set {self.name} {state}")

    def kill(self):
        """As in a power cut: its peers hear nothing more. With its first process go all the others."""
        if self._no_routes_at_death is None:
            self._no_routes_at_death = self.tries_with_no_route()
            self.set_link("down")
            self._first.kill()

    def tries_with_no_route(self):
        """The kernel's count of connections and packets for an address that is not on the hosts' network."""
        if self._no_routes_at_death is not None:
            return self._no_routes_at_death
        counters = Path(f"/proc/{self._first.pid}/net")
        names, values = (line.split() for line in (counters / "snmp").read_text().splitlines()[:2])
        of_ipv6 = dict(line.split() for line in (counters / "snmp6").read_text().splitlines())
        return int(values[names.index("OutNoRoutes")]) + int(of_ipv6["Ip6OutNoRoutes"])
