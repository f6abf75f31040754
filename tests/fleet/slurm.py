"""A real Slurm of one node, with its daemons on loopback and all its files in one folder."""

import contextlib
import ipaddress
import os
import shutil
import socket
import subprocess

from tests.support import missing, wait_until

GPUS = ["/dev/null", "/dev/zero"]  # Slurm asks no more of a GPU than a device file
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
MinJobAge=3600
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:{gpus}
PartitionName=gpu Nodes=ALL
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.host = socket.gethostname().partition(".")[0]
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command):
        environment = os.environ | self.variables
        return subprocess.check_output(command, env=environment, text=True, timeout=60)

    def jobs(self, states="all"):
        """Names, by Slurm's id. Those that have ended stay for the whole test."""
        rows = self.run("squeue", "--all", "--noheader", "--format=%i %j", f"--states={states}")
        return dict(row.split() for row in rows.splitlines())

    def live(self):
        return self.jobs("pending,configuring,running,suspended,completing")

    @contextlib.contextmanager
    def daemon(self, name, *arguments):
        log = self.folder / f"{name}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [f"/usr/sbin/{name}", *map(str, arguments)],
                env=os.environ | self.variables,
                stdout=output,
                stderr=output,
            )
        try:
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            process.wait()
            print(f"--- {name}\n{log.read_text()[-3000:]}")

    def clear(self):
        if jobs := self.live():
            self.run("scancel", "--quiet", *jobs)
        wait_until(lambda: not self.live(), 90, interval=0.2)

    def configure(self):
        with (
            socket.create_server(("127.0.0.1", 0)) as a,
            socket.create_server(("127.0.0.1", 0)) as b,
        ):
            ports = {"controller_port": a.getsockname()[1], "node_port": b.getsockname()[1]}
        folder = self.folder
        text = SETTINGS.format(folder=folder, host=self.host, gpus=len(GPUS), **ports)
        (folder / "slurm.conf").write_text(text)
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{len(GPUS) - 1}]\n")
        for number, device in enumerate(GPUS):
            (folder / f"gpu{number}").symlink_to(device)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))


@contextlib.contextmanager
def run_slurm(folder):
    programs = ["sbatch", *(f"/usr/sbin/{name}" for name in ("munged", "slurmctld", "slurmd"))]
    if os.geteuid() or not all(map(shutil.which, programs)):
        missing("this needs root, and Debian's slurmctld, slurmd and munge")
    # The daemons listen on the address of the host's name.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        missing("Slurm would listen beyond loopback: give this host's name such an address")
    slurm = Slurm(folder)
    slurm.configure()
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with slurm.daemon("munged", "--foreground", f"--socket={folder}/munge.socket", *files):
        wait_until((folder / "munge.socket").exists)
        with slurm.daemon("slurmctld", "-D"), slurm.daemon("slurmd", "-D"):
            wait_until(lambda: slurm.run("sinfo", "-h", "-o%T").strip() == "idle", 60, interval=0.2)
            try:
                yield slurm
            finally:
                slurm.clear()
