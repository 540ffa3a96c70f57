"""Two hosts as network namespaces, joined to each other and to nothing else, with Ray across them.

Each has its own /tmp and /dev/shm. They share this machine's other files, as over NFS.
"""

import contextlib
import os
import secrets
import shlex
import subprocess
import sys
import tempfile

import psutil

ADDRESSES = ("10.77.0.1", "10.77.0.2")
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ADDRESS": f"{ADDRESSES[0]}:6379",
    "RAY_memory_monitor_refresh_ms": "0",
    "TYPEDRAFT_CACHE": "/tmp/cache",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "TMPDIR": "/tmp",
    "OMP_NUM_THREADS": "1",
}
DISCOVERY = "ray._private.services.node_ip_address_from_perspective"
"""It looks for a route to a public address, even if Ray is told its own."""
START_RAY = f"""
import os, sys
from unittest import mock
from ray.scripts.scripts import main
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # so that its agents look for no address
with (
    mock.patch("ray._private.node.Node.start_api_server"),  # which asks cloud metadata services
    mock.patch("{DISCOVERY}", return_value=sys.argv.pop(1)),
):
    main()
"""


class Host:
    def __init__(self, shared):
        """`shared` is a folder that it sees as /mnt."""
        kept = {p for p in map(os.path.realpath, [sys.prefix, __file__]) if p.startswith("/tmp/")}
        if kept:
            raise OSError("the checkout is under /tmp, which each host has for itself")
        setup = f"mount --bind {shlex.quote(str(shared))} /mnt && mount -t tmpfs none /tmp"
        setup += " && mount -t tmpfs none /dev/shm && ip link set lo up && echo ready && read line"
        self.holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", setup],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if (said := self.holder.stdout.readline().strip()) != "ready":
            raise OSError(said)
        self._network = os.readlink(f"/proc/{self.holder.pid}/ns/net")

    def command(self, *words):
        return ["nsenter", f"--target={self.holder.pid}", "--net", "--mount", *map(str, words)]

    def run(self, *words):
        with tempfile.TemporaryFile("w+") as log:  # a daemon would keep a pipe open
            options = {"env": os.environ | ENVIRONMENT, "stdout": log, "stderr": log}
            if subprocess.run(self.command(*words), **options).returncode:
                log.seek(0)
                raise RuntimeError(log.read())

    def start_ray(self, address, *flags):
        sizes = ["--num-cpus=1", "--object-store-memory=200000000", '--resources={"TPU": 0}']
        own = [f"--node-ip-address={address}", "--disable-usage-stats", *sizes]
        self.run(sys.executable, "-c", START_RAY, address, "start", *own, *flags)

    def processes(self):
        def is_here(process):
            with contextlib.suppress(OSError):
                return os.readlink(f"/proc/{process.pid}/ns/net") == self._network

        return [p for p in psutil.process_iter() if p.pid != self.holder.pid and is_here(p)]

    def kill(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self):
        self.kill()
        self.holder.communicate()


@contextlib.contextmanager
def two_hosts(shared):
    """Raises `OSError` where namespaces cannot be made."""
    with contextlib.closing(Host(shared)) as head, contextlib.closing(Host(shared)) as other:
        try:
            head.run(
                "ip",
                "link",
                "add",
                "link0",
                "type",
                "veth",
                "peer",
                "link1",
                "netns",
                other.holder.pid,
            )
        except RuntimeError as error:
            raise OSError("this kernel makes no veth pair") from error
        for number, host in enumerate((head, other)):
            host.run("ip", "address", "add", f"{ADDRESSES[number]}/24", "dev", f"link{number}")
            host.run("ip", "link", "set", f"link{number}", "up")
        head.start_ray(ADDRESSES[0], "--head", "--include-dashboard=false")
        other.start_ray(ADDRESSES[1], f"--address={ENVIRONMENT['RAY_ADDRESS']}")
        yield head, other
