"""A job on two machines, played by two network namespaces that are joined only to each other."""

import contextlib
import json
import os
import shutil
import signal
import subprocess

import pytest
import torch

from tests.harness import layout
from tests.mpi.jobs import MPIRUN, run

IP = shutil.which("ip", path=os.environ.get("PATH", "") + ":/usr/sbin:/sbin")
ADDRESSES = "10.0.0.1", "10.0.0.2"


def ip(*words):
    return subprocess.run([IP, *words], check=True, capture_output=True, text=True).stdout


def remove(namespace):
    for pid in ip("netns", "pids", namespace).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip("netns", "delete", namespace)


@pytest.fixture
def namespaces():
    if IP is None:
        pytest.skip("needs the ip command of iproute2")
    names = [f"lockstep-test-{os.getpid()}-{side}" for side in "ab"]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(remove, name)
            ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
            ip("netns", "exec", names[0], "unshare", "--uts", "true")
        except subprocess.CalledProcessError as refusal:
            pytest.skip(f"cannot make network namespaces here: {refusal.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", address + "/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def entrance(path, namespace, address, command):
    """A script that runs a shell command on one of the machines. Its host name is its address, so needs no look-up."""
    path.write_text(
        f"#!/bin/sh\nexec {IP} netns exec {namespace} unshare --uts sh -c 'hostname {address}; {command}' sh \"$@\"\n"
    )
    path.chmod(0o755)
    return path


def test_two_machines(classifier, namespaces, tmp_path):
    c, epochs = classifier, 5
    here = entrance(tmp_path / "here", namespaces[0], ADDRESSES[0], 'exec "$@"')
    # In place of ssh, whose arguments are a host and a command.
    there = entrance(tmp_path / "there", namespaces[1], ADDRESSES[1], 'shift; eval "$*"')
    launcher = [here, *MPIRUN, "--prtemca", "plm_ssh_agent", there, "--mca", "btl", "self,tcp"]
    changes = {process: {"host": address} for process, address in enumerate(ADDRESSES)}
    results = run(
        c.exported, 2, c.plan, c.data, launcher=launcher, changes=changes, devices="cpu:0,cpu:1", epochs=epochs
    )

    threads = c.exported.run(c.plan, c.data, epochs=epochs, **layout((1, 1, 1, 1)))
    assert results.losses == threads.losses
    torch.testing.assert_close(results.weights, threads.weights, rtol=0, atol=0)
    (wire,) = json.loads(ip("-n", namespaces[1], "-json", "-statistics", "link", "show", "wire"))
    gradient_bytes = 4 * sum(parameter.numel() for parameter in c.exported.model.parameters())
    assert wire["stats64"]["tx"]["bytes"] > len(results.losses) * gradient_bytes
