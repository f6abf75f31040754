"""A training run on several hosts that saves its work when it is preempted, and resumes.

    coordinator submit gpu --hosts 2 --preemptible --stop-grace 60 -- torchrun train_gang.py

Plain `python train_gang.py` works too, with one process on each host. The checkpoint must be on
storage that all hosts share. It trains on the CPU: for GPUs use "nccl", and $LOCAL_RANK's device.
"""

import argparse
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

SAVE_EVERY = 1000  # a host that dies gives no notice


def train(checkpoint: Path, steps: int, told_to_stop: threading.Event) -> None:
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    print(f"rank {rank} of {dist.get_world_size()} starts at step {step}", flush=True)

    while step < steps:
        torch.manual_seed(step * dist.get_world_size() + rank)
        inputs = torch.randn(32, 8)
        loss = torch.nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1

        # The signal reaches each host at its own time, so they agree on a step to stop at.
        stopping = torch.tensor(int(told_to_stop.is_set()))
        dist.all_reduce(stopping)
        if rank == 0 and (stopping or step % SAVE_EVERY == 0 or step == steps):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, partial := checkpoint.with_suffix(".partial"))
            partial.replace(checkpoint)
            print(f"saved step {step}, loss {loss.item():.6g}", flush=True)
        if stopping:
            break


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--steps", type=int, default=10_000)
    arguments = parser.parse_args()

    told_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: told_to_stop.set())
    dist.init_process_group("gloo")
    train(arguments.checkpoint, arguments.steps, told_to_stop)
    dist.destroy_process_group()  # status 0 is fine: a job that was told to stop runs again


if __name__ == "__main__":
    main()
