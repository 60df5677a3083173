"""A real Slurm of two nodes on loopback, started from a scratch folder."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.workspace import tool, wait_for

CONFIG = """\
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort={ports[0]}
AuthInfo=socket={folder}/munge.socket
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
ReturnToService=2
GresTypes=gpu
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 Gres=gpu:2
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 Gres=gpu:2
PartitionName=main Nodes=first Default=YES State=UP
PartitionName=both Nodes=ALL State=UP
PartitionName=closed Nodes=ALL State=DOWN
"""


def free_ports():
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextmanager
def cluster(monkeypatch):
    programs = {name: tool(name) for name in ("munged", "slurmctld", "slurmd")}
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        folder.chmod(0o755)
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(
            CONFIG.format(host=host, ports=free_ports(), folder=folder, user=getpass.getuser())
        )
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "gres.conf").write_text(
            "".join(f"Name=gpu File=/dev/{name} Flags=nvidia_gpu_env\n" for name in ("null", "zero"))
        )
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(name, *arguments):
            log = running.enter_context((folder / f"{name}.log").open("a"))
            process = running.enter_context(subprocess.Popen([programs[name], *arguments], stdout=log, stderr=log))
            running.callback(process.terminate)

        files = {"socket": "munge.socket", "key-file": "munge.key", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        start("munged", "-F", "--force", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_for((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        for node in ("first", "second"):
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: ask("sinfo", "-h", "-p", "both", "-o", "%t") == "idle", 60)
        try:
            yield
        finally:
            ask("scancel", f"--user={getpass.getuser()}")
            wait_for(lambda: not ask("squeue", "-h"), 90)
