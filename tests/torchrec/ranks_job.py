"""One rank of test_two_ranks_train_as_one, started by torchrun with a device and a scratch folder."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from models import KEYS, bag_configs, dlrm, make_batch, run_from_the_manual, sequence_configs
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import embank
from embank.torchrec import convert

DEVICE, FOLDER = sys.argv[1:]
os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"  # lets the ranks share one GPU
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
RANK, WORLD, META = dist.get_rank(), dist.group.WORLD, torch.device("meta")
RULE = embank.Adagrad(0.1, eps=1e-3)
SHARDINGS = {"users": {"sharding": "row"}, "movies": {"sharding": "column"}, "tags": {"sharding": "replicated"}}


def peak_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def whole_state(model):
    prefix = "sparse_arch.embedding_bag_collection.embedding_bags."
    return model.state_dict() | model.sparse_arch.embedding_bag_collection.bank.full_state_dict(prefix)


def a_large_table_is_never_whole():
    config = EmbeddingBagConfig(name="t", num_embeddings=1 << 20, embedding_dim=64)
    before, collection = peak_bytes(), EmbeddingBagCollection([config], device=META)
    converted = convert(collection, process_group=WORLD, tables={"t": {"sharding": "row"}})
    assert converted.bank.weight("t").shape == (1 << 19, 64)
    assert peak_bytes() - before < 0.75 * (4 << 26)
    with pytest.raises(embank.InvalidArgumentError, match="init_fn"):
        convert(EmbeddingBagCollection(bag_configs(init_fn=torch.zero_), device=META), process_group=WORLD)


def trains_as_on_one_rank(made_on):
    torch.manual_seed(0)
    original = dlrm(made_on)
    single = convert(copy.deepcopy(original), RULE, DEVICE, seed=1).to(DEVICE)
    sharded = convert(original, RULE, DEVICE, process_group=WORLD, tables=SHARDINGS, seed=1).to(DEVICE)
    wrapped, initial = DistributedDataParallel(sharded), copy.deepcopy(single.state_dict())
    for _ in range(3):
        batches = [(torch.rand(5, 3).to(DEVICE), make_batch(device=DEVICE)) for _ in range(2)]
        wrapped(*batches[RANK]).sin().mean().backward()
        torch.cat([single(*batch) for batch in batches]).sin().mean().backward()
        for model in sharded, single:
            torch.optim.SGD(model.parameters(), 0.5).step()
            model.zero_grad()
    assert_close(whole_state(sharded), single.state_dict(), check_device=False)
    assert not any(torch.equal(value, initial[key]) for key, value in single.state_dict().items())


def sequences_and_uneven_batches_train_as_on_one_rank():
    def loss(model, batch):
        rows = [model.bags(batch).values(), *(each.values() for each in model.sequences(batch).values())]
        return sum(part.sin().sum() for part in rows)

    bags = EmbeddingBagCollection(bag_configs(shared_key=True))
    original = torch.nn.ModuleDict({"bags": bags, "sequences": EmbeddingCollection(sequence_configs(shared_key=True))})
    single = convert(copy.deepcopy(original), RULE, DEVICE)
    sharded = convert(original, RULE, DEVICE, process_group=WORLD, tables=SHARDINGS)
    for keys in KEYS, KEYS[::-1]:
        batches = [make_batch(keys, sizes, inverse=True, device=DEVICE) for sizes in ([2, 5, 1, 4], [3, 1, 6, 6])]
        loss(sharded, batches[RANK]).backward()
        (sum(loss(single, batch) for batch in batches) / 2).backward()
    for name, collection in sharded.items():
        expected = single[name].bank.state_dict()
        assert_close(collection.bank.full_state_dict(), expected, check_device=False, rtol=1e-4, atol=1e-5)


def goes_on_from_a_model_that_torchrec_sharded():
    def train(model):
        outputs = model(batches[RANK])
        outputs.values().sin().sum().backward()
        return outputs.to_dict()

    theirs, ours = (torch.nn.Sequential(EmbeddingBagCollection(bag_configs(), device=META)) for _ in range(2))
    apply_optimizer_in_backward(RowWiseAdagrad, theirs.parameters(), {"lr": 0.1, "eps": 1e-8})
    places = {name: table_wise(rank) for name, rank in [("users", 0), ("movies", 1), ("tags", 0)]}
    plan = ShardingPlan({"0": construct_module_sharding_plan(theirs[0], places, local_size=1, device_type=DEVICE)})
    batches, folder = [make_batch(device=DEVICE) for _ in range(2)], Path(FOLDER, "saved")
    theirs = DistributedModelParallel(theirs, device=batches[0].device(), plan=plan)
    train(theirs)
    saved = {"model": theirs.state_dict(), "optimizer": theirs.fused_optimizer.state_dict()}
    torch.distributed.checkpoint.save(saved, checkpoint_id=folder)
    shardings = SHARDINGS | {"movies": {"sharding": "table"}}
    ours = convert(ours, embank.RowwiseAdagrad(0.1), DEVICE, process_group=WORLD, tables=shardings)
    run_from_the_manual("momentum1", torch=torch, model=ours, path="0", folder=folder)
    for _ in range(3):
        assert_close(train(ours), train(theirs))


if DEVICE == "cpu":
    a_large_table_is_never_whole()
trains_as_on_one_rank(None)
trains_as_on_one_rank(META)
sequences_and_uneven_batches_train_as_on_one_rank()
goes_on_from_a_model_that_torchrec_sharded()
dist.destroy_process_group()
Path(FOLDER, f"done-{RANK}").touch()
