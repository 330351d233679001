"""Writes what users store, with the Embank that is imported: `python write.py FOLDER`.

Run it once for a release, with that release's build and with TorchRec installed. The folder must have bank.json,
keyed.json, trainer.json and log.csv. A release's files are never written again, because test_released.py shows that
later code opens them.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.utils._pytree import tree_map

import embank

EXTRAS = {"position": b"\x01\x00\x02"}

KEYED_STEPS = 6  # that the saved keyed bank has made
EXPORT_DTYPES = {"recent": "int8", "popular": "int4", "every": "f16", "plain": "bf16"}


def train(bank):
    ids, offsets = torch.arange(20) * 5 % 6, torch.arange(0, 21, 2)
    bank(ids, offsets).square().sum().backward()
    bank.optimizer.step()
    bank.optimizer.zero_grad()


def keyed_batch(*steps):
    """One id a sample. Each step brings a new id to every table, so the tables with a policy admit and evict."""
    numbers = torch.tensor([number for step in steps for number in (0, 2 * step, 2 * step + 1, 2 * step + 2)])
    return dict.fromkeys(["recent", "popular", "every"], (numbers - 3) * (2**58 + 1)) | {"plain": numbers}


def train_keyed(bank, steps):
    for step in steps:
        (bank(keyed_batch(step)) - 1).square().sum().backward()


def served_rows(served):
    """Of stored ids, evicted ones, and some that were never seen."""
    return served(keyed_batch(*range(KEYED_STEPS + 3)))


def state_of(bank):
    return {"bank": bank.full_state_dict(), "optimizer": bank.optimizer.full_state_dict()}


def joint_model(bank):
    model = torch.nn.ModuleDict({"bank": bank, "top": torch.nn.Linear(2, 1)})
    return model, embank.JointOptimizer(torch.optim.Adam(model.parameters()), bank.optimizer)


def write_banks(folder):
    for name in "deferred", "fused":
        bank = embank.EmbeddingBank.from_config(folder / "bank.json", "cpu", fused=name == "fused")
        train(bank)
        bank.optimizer.param_groups[1]["lr"] = 0.3
        train(bank)
        bank.freeze("tag1")
        torch.save(bank, folder / f"{name}-bank.pt")
    bank.save(folder / "checkpoint", extras=EXTRAS)
    torch.save({"bank": bank.state_dict(), "optimizer": bank.optimizer.state_dict()}, folder / "state.pt")
    train(bank)
    torch.save({name: bank.weight(name).clone() for name in bank.table_names}, folder / "after-one-more-step.pt")


def write_joint(folder):
    model, optimizer = joint_model(torch.load(folder / "deferred-bank.pt", weights_only=False))
    model.top(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "joint-state.pt")
    torch.save((model, optimizer), folder / "joint.pt")


def write_keyed(folder):
    bank = embank.EmbeddingBank.from_config(folder / "keyed.json", "cpu")
    train_keyed(bank, range(KEYED_STEPS))
    bank.save(folder / "keyed-checkpoint")
    torch.save(bank, folder / "keyed-bank.pt")
    torch.save({"bank": bank.state_dict(), "optimizer": bank.optimizer.state_dict()}, folder / "keyed-state.pt")
    bank.export(folder / "export", EXPORT_DTYPES, extras=EXTRAS)
    train_keyed(bank, range(KEYED_STEPS, KEYED_STEPS + 2))
    torch.save(state_of(bank), folder / "keyed-after-two-more-steps.pt")
    bank.export(folder / "delta", changes=True)
    with embank.serving.ServingBank(folder / "export") as served:
        before = served_rows(served)
        served.apply(folder / "delta")
        torch.save({"export": before, "delta": served_rows(served)}, folder / "served.pt")
    embank.record_batches(folder / "batches.safetensors", map(keyed_batch, range(3)))


def write_converted(folder):
    import torchrec

    from embank.torchrec import convert

    table = {"name": "t", "num_embeddings": 6, "embedding_dim": 4, "feature_names": ["a", "b"]}
    bags = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(**table)])
    sequences = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(**table)])
    model = convert(torch.nn.ModuleDict({"bags": bags, "sequences": sequences}), embank.SGD(1))
    torch.save({"model": model, "state": model.state_dict()}, folder / "converted.pt")


def write_pieces(rank, folder):
    """What each of two ranks saves for itself, with the planner's choice of sharding, and the same tables whole."""
    dist.init_process_group("gloo", f"file://{folder.resolve()}/rendezvous", rank=rank, world_size=2)
    bank = embank.EmbeddingBank.from_config(folder / "bank.json", "cpu", process_group=dist.group.WORLD)
    train(bank)
    state = {"bank": bank.state_dict(), "optimizer": bank.optimizer.state_dict()}
    own = tree_map(lambda value: value.to_local() if hasattr(value, "to_local") else value, state)
    torch.save(own, folder / f"rank-{rank}-state.pt")
    bank.save(folder / "ranks-checkpoint")

    keyed = embank.EmbeddingBank.from_config(folder / "keyed.json", "cpu", process_group=dist.group.WORLD)
    train_keyed(keyed, range(KEYED_STEPS))
    keyed.save(folder / "keyed-ranks-checkpoint")
    whole = state_of(keyed)
    if rank == 0:
        torch.save(whole, folder / "keyed-ranks-state.pt")
    dist.destroy_process_group()


def write_trainer(folder):
    """On two ranks, and stopped in the middle of the second epoch."""
    program = [f"{os.environ['EMBANK_BIN']}/embank-dlrm", "trainer.json", "--device", "cpu"]
    ranks = [Path(__file__).resolve().parents[2] / "tools" / "local-ranks", "2"]
    subprocess.run([*ranks, *program, "--max-steps", "7", "--save", "trainer-checkpoint"], cwd=folder, check=True)
    outputs = ["--predictions", "final.csv", "--export", "trainer-export"]
    subprocess.run([*program, "--resume", "trainer-checkpoint", *outputs], cwd=folder, check=True)
    subprocess.run([*program, "--record-batches", "trainer-batches.safetensors"], cwd=folder, check=True)


if __name__ == "__main__":
    for write in write_banks, write_joint, write_keyed, write_converted, write_trainer:
        write(Path(sys.argv[1]))
    torch.multiprocessing.spawn(write_pieces, (Path(sys.argv[1]),), nprocs=2)
