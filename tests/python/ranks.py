"""Starts two ranks that talk over loopback."""

import os
import socket
import subprocess
import sys

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_on_two_ranks(*job):
    """Returns what the ranks printed."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*torchrun, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *job]
    with subprocess.Popen(command, env=os.environ | LOOPBACK, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            printed, _ = launcher.communicate(timeout=300)
        finally:
            launcher.terminate()  # unlike a kill, this lets it end its ranks
    assert launcher.returncode == 0, printed
    return printed
