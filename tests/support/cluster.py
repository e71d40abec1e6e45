"""Two hosts on this machine, with their own network, name, mounts and processes. Needs root.

They reach only each other, over one veth pair. Ending a host's first process interfaces all of it.
"""

import os
import shlex
import subprocess
import time

import psutil

from support.harness import Job

ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}

SLURM_CONF = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
DefMemPerCPU=1000
ReturnToService=2
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd-%n.log
GresTypes=gpu
NodeName=node[1-2] CPUs=1 RealMemory=4000 Gres=gpu:1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES State=UP GraceTime=20
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
"""

SSHD_CONF = """
HostKey {directory}/key
AuthorizedKeysFile {directory}/key.pub
PermitRootLogin prohibit-password
StrictModes no
UsePAM no
PidFile none
SetEnv PATH={directory}/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
"""

SSH_CONF = """
IdentityFile {directory}/key
UserKnownHostsFile {directory}/known_hosts
"""


def format_nvidia_smi(output, status=0):
    """Return the source of a stub for nvidia-smi."""
    return f"#!/bin/sh\nprintf '%s\\n' {shlex.quote(output)}\nexit {status}\n"


def install_nvidia_smi(directory, text):
    """Write the stub, and return the environment in which it is found."""
    program = directory / "bin/nvidia-smi"
    program.parent.mkdir(exist_ok=True)
    program.write_text(text)
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Host:
    def __init__(self, name):
        namespaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
        init = f"hostname {name}; while :; do sleep 1000 & wait; done"  # bash reaps orphans
        self.unshare = subprocess.Popen(["unshare", *namespaces, "bash", "-c", init])
        wait_until(lambda: len(psutil.Process(self.unshare.pid).children(recursive=True)) == 2)
        (self.init,) = psutil.Process(self.unshare.pid).children()

    def get_nsenter_command(self, directory):
        namespaces = ["--net", "--uts", "--mount", "--pid"]
        return ["nsenter", "--target", str(self.init.pid), *namespaces, f"--wdns={directory}"]

    def run(self, *command, directory="/", env=None, check=True):
        result = subprocess.run(
            [*self.get_nsenter_command(directory), *map(str, command)],
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert result.returncode == 0 or not check, result.stdout + result.stderr
        return result.stdout + result.stderr

    def start(self, command, out, directory, env):
        return Job([*self.get_nsenter_command(directory), *command], out, directory, env)

    def list_python_processes(self):
        return [
            name
            for name in self.run("ps", "-eo", "comm=").split()
            if name.startswith(("py", "pt_"))
        ]

    def shut_down(self):
        self.init.kill()
        self.unshare.wait()


def start_cluster(directory, cleanup):
    """Start both hosts. They share `directory`, except that each has its own `local`."""
    (directory / "local").mkdir()
    names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
    (directory / "hosts").write_text("127.0.0.1 localhost\n" + names)
    for name, text in {"slurm": SLURM_CONF, "sshd": SSHD_CONF, "ssh": SSH_CONF}.items():
        (directory / f"{name}.conf").write_text(text.format(directory=directory))
    (directory / "munge.key").write_bytes(os.urandom(128))
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / "key"], check=True
    )
    (directory / "known_hosts").write_text("node1,node2 " + (directory / "key.pub").read_text())

    hosts = []
    for name in ADDRESSES:
        hosts.append(Host(name))
        cleanup.callback(hosts[-1].shut_down)
    interfaces = [["eth0", "netns", str(host.init.pid)] for host in hosts]
    subprocess.run(
        ["ip", "link", "add", *interfaces[0], "type", "veth", "peer", *interfaces[1]], check=True
    )
    for host, address in zip(hosts, ADDRESSES.values(), strict=True):
        setup = f"""
            ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up
            mount --bind hosts /etc/hosts; mount --bind /dev/null /etc/resolv.conf
            mount -t tmpfs tmpfs local; mount -t tmpfs -o mode=755 tmpfs /run
            mkdir /run/sshd /run/munge /run/slurm
            mount -t tmpfs tmpfs /etc/slurm; cp slurm.conf /etc/slurm
            echo Name=gpu File=/dev/null >/etc/slurm/gres.conf
            /usr/sbin/sshd -f "$PWD/sshd.conf"
            munged --force --key-file "$PWD/munge.key" --log-file /run/munge/log \\
                --seed-file /run/munge/seed
            if [ "$(hostname)" = node1 ]; then slurmctld; fi
            slurmd
        """
        host.run("bash", "-ec", setup, directory=directory)
    wait_until(lambda: hosts[0].run("sinfo", "-h", "-o", "%t %D", check=False) == "idle 2\n")
    return hosts
