"""Scale-out over two hosts that share only a link and a folder. See support/hosts.py."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from hosts import ADDRESSES, ENVIRONMENT, two_hosts

pytestmark = pytest.mark.slow
PROGRAM = Path(tiny.__file__).with_name("on_two_hosts.py")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    shared = tmp_path_factory.mktemp("shared")
    tiny.save_model(shared / "model")
    with contextlib.ExitStack() as stack:
        try:
            pair = stack.enter_context(two_hosts(shared))
        except OSError as error:
            pytest.skip(f"Two hosts cannot be made here: {error}")
        yield pair


def check(head, name, fault=None):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = head.command(sys.executable, PROGRAM, name)
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, **pipes) as program:
        try:
            for line in program.stdout:
                if line.startswith("FAULT"):
                    fault()
                    print(file=program.stdin, flush=True)
            assert program.wait() == 0
        finally:
            program.kill()


def test_every_way_to_scale_out_gives_the_single_engines_outputs(hosts):
    check(hosts[0], "outputs")


@pytest.mark.parametrize("fault", ["cut", "kill"])
def test_a_lost_host_loses_no_row_and_hangs_nothing(hosts, fault):
    head, other = hosts
    if not any("raylet" in process.name() for process in other.processes()):
        other.start_ray(ADDRESSES[1], f"--address={ENVIRONMENT['RAY_ADDRESS']}")
    cut = ("ip", "link", "set", "link1")
    check(head, fault, other.kill if fault == "kill" else lambda: other.run(*cut, "down"))
    other.kill()
    other.run(*cut, "up")


def test_ray_looked_for_no_address_outside(hosts):
    """It reads the logs of the tests above. grep's status is 1 only if it has searched in vain."""
    search = "grep -r --include='*.err' 'external connectivity' /tmp/ray; test $? = 1"
    for host in hosts:
        host.run("sh", "-c", f"find /tmp/ray -name '*.err' | grep -q . && {{ {search}; }}")
