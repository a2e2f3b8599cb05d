"""Several hosts on one machine, each with its own network, name, mounts and scratch folder.

The calling process must be in namespaces of its own, as `make test-hosts` arranges, so all that is
made here goes when it ends. It routes the hosts' packets itself, so that the delay needs no
module of the kernel.
"""

import collections
import fcntl
import os
import select
import shlex
import socket
import struct
import subprocess
import sys
import threading
import time

DELAY_S = 0.01
"""Each way."""
_SET_INTERFACE, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_SET_UP = "ip link set lo up && ip link set {0} mtu 65000 up && ip address add {1}/24 dev {0}"


class Network:
    """Carries packets between hosts, late, and drops those of the hosts that are `cut_off`."""

    def __init__(self):
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            raise RuntimeError("these tests need namespaces of their own; run `make test-hosts`")
        self.cut_off, self._links, self._count = set(), {}, 0
        name, self.address = self.add_link()
        subprocess.run(_SET_UP.format(name, self.address), shell=True, check=True)
        threading.Thread(target=self._route, daemon=True).start()

    def add_link(self):
        self._count += 1
        name, address = f"link{self._count}", f"10.0.0.{self._count}"
        link = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(
            link, _SET_INTERFACE, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER)
        )
        self._links[address] = link
        return name, address

    def _route(self):
        travelling = collections.deque()
        while True:
            wait_s = max(travelling[0][0] - time.monotonic(), 0) if travelling else 0.05
            links = self._links.copy()
            for link in select.select(links.values(), [], [], wait_s)[0]:
                try:
                    travelling.append((time.monotonic() + DELAY_S, os.read(link, 2**16)))
                except OSError:
                    # Its host has ended.
                    del self._links[next(own for own in links if links[own] == link)]
            while travelling and travelling[0][0] <= time.monotonic():
                packet = travelling.popleft()[1]
                ends = [socket.inet_ntoa(packet[at : at + 4]) for at in (12, 16)]
                if packet[0] >> 4 == 4 and ends[1] in links and self.cut_off.isdisjoint(ends):
                    try:
                        os.write(links[ends[1]], packet)
                    except OSError:
                        continue


class Host:
    """Runs one Dask worker. `mounts` are shell commands, which affect only this host."""

    def __init__(self, network, scheduler, mounts, memory="1GB"):
        link, self.address = network.add_link()
        worker = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler, "--no-nanny"]
        worker += ["--no-dashboard", "--nthreads=1", f"--memory-limit={memory}"]
        worker += [f"--host={self.address}", f"--name={self.address}"]
        steps = ["echo", "read _", f"hostname {link}", _SET_UP.format(link, self.address), *mounts]
        script = " && ".join([*steps, f"exec {shlex.join(worker)}"])
        # With its own numbers for processes, all of a host's end with it, as its mounts do.
        namespaces = ["--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
        )
        with self._process.stdin as go, self._process.stdout as ready:
            ready.readline()
            subprocess.run(["ip", "link", "set", link, "netns", str(self._process.pid)], check=True)
            go.write(b"\n")

    @property
    def is_running(self):
        return self._process.poll() is None

    def kill(self):
        self._process.kill()
        self._process.wait()
