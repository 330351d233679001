"""Converted models against TorchRec itself: `make test-torchrec`."""

import copy
import functools
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from models import KEYS, bag_configs, dlrm, make_batch, run_from_the_manual, sequence_configs
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingCollection,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM_DCN
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import embank
from embank.torchrec import convert

RULE = embank.Adagrad(0.1, eps=1e-3)


def comparable(output):
    if isinstance(output, KeyedTensor):
        return {f"{place} {key}": output[key] for place, key in enumerate(output.keys())}
    if isinstance(output, dict):
        assert all(type(each) is JaggedTensor for each in output.values())
        parts = {key: (each.values(), each.lengths(), each.weights_or_none()) for key, each in output.items()}
        return {f"{n} {key} {m}": part for n, key in enumerate(parts) for m, part in enumerate(parts[key])}
    return {"output": output}


def assert_trains_alike(original, make_arguments, device, fused=True):
    """The original stays on the CPU."""
    converted = convert(copy.deepcopy(original).to(device), RULE, fused=fused)
    initial, close = copy.deepcopy(original.state_dict()), {"rtol": 1e-4, "atol": 1e-5, "check_device": False}
    banks = [module.optimizer for module in converted.modules() if isinstance(module, embank.EmbeddingBank)]
    theirs, dense = (torch.optim.Adagrad(each.parameters(), 0.1, eps=1e-3) for each in (original, converted))
    for _ in range(3):
        arguments, outputs = make_arguments(), []
        runs = (original, theirs, "cpu"), (converted, embank.JointOptimizer(dense, *banks), device)
        for model, optimizer, place in runs:
            outputs.append(comparable(model(*(argument.to(torch.device(place)) for argument in arguments))))
            sum(part.sin().sum() for part in outputs[-1].values() if part is not None and part.requires_grad).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_close(*outputs, **close)
        assert all(part.device.type == device for part in outputs[1].values() if part is not None)
    assert list(converted.state_dict()) == list(initial)
    assert_close(converted.state_dict(), original.state_dict(), **close)
    tables = {key: value.cpu() for key, value in converted.state_dict().items() if "embed" in key}
    assert not any(torch.equal(value, initial[key]) for key, value in tables.items())


BATCHES = {
    "in order": {},
    "in another order": {"keys": ["tags", "history", "unused", "user", "item"]},
    "a repeated key": {"keys": [*KEYS, "item"]},
    "inverse indices": {"inverse": True},
    "a batch size for each key": {"keys": ["tags", "unused", *KEYS[:3]], "sizes": [2, 9, 5, 1, 4], "inverse": True},
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("shared_key", [False, True])
@pytest.mark.parametrize(("is_weighted", "has_weights"), [(False, False), (False, True), (True, True)])
def test_bags(device, batch, shared_key, is_weighted, has_weights):
    configs = bag_configs(PoolingType.SUM if is_weighted else PoolingType.MEAN, shared_key)
    collection = EmbeddingBagCollection(configs, is_weighted)
    assert_trains_alike(collection, lambda: [make_batch(weighted=has_weights, **BATCHES[batch])], device, shared_key)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("shared_key", [False, True])
def test_sequences(device, batch, shared_key):
    collection = EmbeddingCollection(sequence_configs(shared_key), need_indices=shared_key)
    assert_trains_alike(collection, lambda: [make_batch(weighted=True, **BATCHES[batch])], device)
    converted = convert(copy.deepcopy(collection))
    for method in "embedding_configs", "need_indices", "embedding_dim", "embedding_names_by_table":
        assert repr(getattr(converted, method)()) == repr(getattr(collection, method)())


@pytest.mark.parametrize(
    "make",
    [
        dlrm,
        lambda: DLRM_DCN(EmbeddingBagCollection(bag_configs()), 3, [8, 4], [8, 1], 2, 2),
        lambda: SimpleDeepFMNN(3, EmbeddingBagCollection(bag_configs()), 8, 4),
    ],
)
def test_the_models_of_torchrec(device, make):
    assert_trains_alike(make(), lambda: [torch.rand(5, 3), make_batch()], device)


def test_a_weighted_collection_needs_weights():
    original = EmbeddingBagCollection(bag_configs(PoolingType.SUM), is_weighted=True)
    converted = convert(copy.deepcopy(original))
    for call, error in (original, AssertionError), (converted, ValueError), (converted.prepare, ValueError):
        with pytest.raises(error, match="weights"):
            call(make_batch())


def test_weights_that_are_learnt_by_position(device):
    collection = EmbeddingBagCollection(bag_configs(PoolingType.SUM), is_weighted=True)
    model = FeatureProcessedEmbeddingBagCollection(collection, PositionWeightedModuleCollection(dict.fromkeys(KEYS, 4)))
    assert_trains_alike(model, lambda: [make_batch()], device)


def test_a_state_dict_goes_both_ways_and_copies_work(device):
    original, converted = dlrm().to(device), convert(dlrm()).to(device)
    arguments = torch.rand(5, 3, device=device), make_batch(device=device)
    converted.load_state_dict(original.state_dict())
    assert_close(converted(*arguments), original(*arguments))
    converted(*arguments).sum().backward()
    original.load_state_dict(converted.state_dict())
    for other in original, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert_close(other(*arguments), converted(*arguments))
    ours, theirs = (each.sparse_arch.embedding_bag_collection for each in (converted, original))
    assert_close(ours.embedding_bags["movies"].weight, theirs.embedding_bags["movies"].weight)
    assert_close(ours(ours.prepare(arguments[1])).values(), theirs(arguments[1]).values())


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("released/*/converted.pt")))
def test_a_converted_model_that_a_release_pickled(path):
    saved = torch.load(path, weights_only=False)
    model, rows = saved["model"], {key: value.clone() for key, value in saved["state"].items()}
    batch = KeyedJaggedTensor(["a", "b"], torch.tensor([1, 2, 3]), lengths=torch.tensor([1, 2]))
    pooled, sequences = model.bags(batch), model.sequences(batch)
    assert_close(pooled["b"][0], rows["bags.embedding_bags.t.weight"][2:4].sum(0))
    assert_close(sequences["b"].values(), rows["sequences.embeddings.t.weight"][2:4])
    (pooled["a"].sum() + sequences["a"].values().sum()).backward()
    for key, value in model.state_dict().items():
        assert_close(value[1], rows[key][1] - 1)


def test_fp16_tables_frozen_tables_and_a_collection_used_twice(device):
    collection = EmbeddingBagCollection(bag_configs(data_type=DataType.FP16), device=torch.device(device))
    collection.embedding_bags.users.requires_grad_(False)
    model, batch = convert(nn.ModuleList([collection, collection]), RULE), make_batch(device=device)
    assert model[0] is model[1]
    assert model[0].bank.weight("movies").dtype == torch.float16
    assert_close(model[0](batch).values(), collection(batch).values(), rtol=2e-3, atol=1e-3)
    model[0](batch).values().sum().backward()
    same = [torch.equal(model[0].bank.weight(name), bag.weight) for name, bag in collection.embedding_bags.items()]
    assert same == [True, False, False]


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({}, -(20**-0.5), 20**-0.5),
        ({"weight_init_min": 2, "weight_init_max": 3}, 2, 3),
        ({"init_fn": functools.partial(nn.init.normal_, mean=5, std=0.1)}, 4.6, 5.4),
        ({"init_fn": lambda weight: weight.data.uniform_(7, 8)}, 7, 8),
    ],
)
def test_a_collection_on_the_meta_device_starts_as_its_configuration_says(device, options, low, high):
    collection = convert(EmbeddingBagCollection(bag_configs(**options), device=torch.device("meta")), device=device)
    for to_reset in [collection], list(collection.modules()), []:
        rows = torch.cat([table.weight for table in collection.embedding_bags.values()])
        assert low <= rows.min() < low + (high - low) / 3 < high - (high - low) / 3 < rows.max() <= high
        collection(make_batch(device=device)).values().mul(1000).sum().backward()
        for module in to_reset:
            module.reset_parameters()


class Doubling(EmbeddingBagCollection):
    def forward(self, features):
        return super().forward(features).values() * 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda each: setattr(each, "__class__", Doubling), "Doubling with a forward of its own"),
        (lambda each: each.register_forward_hook(print), "hook"),
        (lambda each: each.embedding_bags.tags.weight.register_hook(print), "'tags' has a hook"),
        (lambda each: each.add_module("norm", nn.LayerNorm(4)), "state of its own"),
        (lambda each: setattr(each.embedding_bags.tags, "weight", each.embedding_bags.users.weight), "'users' shares"),
        (lambda each: apply_optimizer_in_backward(torch.optim.SGD, each.parameters(), {"lr": 1}), "optimizer="),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(spoil, message):
    model = nn.ModuleDict({name: EmbeddingBagCollection(bag_configs()) for name in ("good", "bad")})
    spoil(model.bad)
    with pytest.raises(embank.InvalidArgumentError, match=f"cannot convert bad: .*{message}"):
        convert(model)
    assert type(model.good) is EmbeddingBagCollection


def test_other_mistakes():
    with pytest.raises(ValueError, match="no EmbeddingBagCollection"):
        convert(nn.Linear(1, 1))
    with pytest.raises(KeyError, match="userz"):
        convert(dlrm(), tables={"userz": {"lr": 1}})
    with pytest.raises(ValueError, match="inverse_indices"):
        convert(EmbeddingBagCollection(bag_configs()))(make_batch(sizes=[1, 2, 3, 4]))


@pytest.mark.parametrize("prefix", [None, "sparse"])
@pytest.mark.parametrize("fused", [True, False])
def test_combined_optimizer(prefix, fused):
    def make():
        model = convert(dlrm(), embank.Adam(0.1), fused=fused)
        dense = KeyedOptimizerWrapper(dict(model.named_parameters()), lambda each: torch.optim.SGD(each, 0.1))
        ours = model.sparse_arch.embedding_bag_collection.bank.optimizer
        return model, CombinedOptimizer([(prefix, ours) if prefix else ours, dense])

    def step(model, optimizer):
        optimizer.zero_grad()
        model(*arguments).sum().backward()
        optimizer.step()

    run, resumed, arguments = make(), make(), (torch.rand(5, 3), make_batch())
    run[1].param_groups[1]["lr"] = 0.3
    step(*run)
    for source, target in zip(run, resumed, strict=True):
        target.load_state_dict(pickle.loads(pickle.dumps(source.state_dict())))
    for each in run, resumed:
        step(*each)
    assert_close(resumed[0].state_dict(), run[0].state_dict(), rtol=0, atol=0)


def test_a_batch_in_order_adds_nothing_to_the_step_of_the_bank(device):
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func.name(), [each.data_ptr() for each in args if isinstance(each, torch.Tensor)]))
            return func(*args, **(kwargs or {}))

    collection, seen = convert(EmbeddingBagCollection(bag_configs()), device=device), []
    batch = make_batch(weighted=True, device=device)
    offsets = batch.offsets()
    with Operators(), torch.no_grad():
        collection(batch)
    assert [(name, addresses[-2:]) for name, addresses in seen] == [
        ("embank::bank_forward", [batch.values().data_ptr(), offsets.data_ptr()])
    ]


def test_a_batch_in_order_gives_the_gpu_only_the_work_of_the_bank(gpu):
    def kernels_and_copies(look_up):
        look_up().backward(gradient)
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            look_up().backward(gradient)
            torch.cuda.synchronize()
        return sorted(event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)

    collection = convert(EmbeddingBagCollection(bag_configs()), device=gpu)
    batch, gradient = make_batch(weighted=True, device=gpu), torch.ones(5, 16, device=gpu)
    of_the_bank = kernels_and_copies(lambda: collection.bank(batch.values(), batch.offsets()))
    assert of_the_bank
    assert kernels_and_copies(lambda: collection(batch).values()) == of_the_bank


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("keys", [KEYS, KEYS[::-1]], ids=["in order", "in another order"])
@pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])
def test_a_step_does_not_wait_for_the_gpu(gpu, fused, keys, pooled):
    def step():
        batch = KeyedJaggedTensor(keys, source.values(), lengths=source.lengths(), length_per_key=length_per_key)
        output = collection(batch)
        parts = [output.values()] if pooled else [each.values() for each in output.values()]
        sum(part.sum() for part in parts).backward()
        collection.bank.optimizer.step()
        collection.zero_grad()

    original = EmbeddingBagCollection(bag_configs()) if pooled else EmbeddingCollection(sequence_configs())
    collection, source = convert(original, device=gpu, fused=fused), make_batch(keys, device=gpu)
    length_per_key = None if pooled else source.length_per_key()  # the shapes of the sequences' outputs
    step()
    torch.cuda._sleep(10**9)
    slept = torch.cuda.current_stream().record_event()
    step()
    step()
    assert not slept.query()


def test_a_converted_model_compiles(device):
    model = convert(EmbeddingBagCollection(bag_configs()), device=device)
    batch = make_batch(KEYS[::-1], weighted=True, device=device)
    batch = KeyedJaggedTensor(batch.keys(), batch.values(), batch.weights(), offsets=batch.offsets())
    compiled = torch.compile(lambda: model(batch).values(), fullgraph=True, backend="aot_eager")
    assert_close(compiled(), model(batch).values())


def test_the_manual_brings_the_state_of_fbgemm_along(device):
    location = fbgemm.EmbeddingLocation.HOST if device == "cpu" else fbgemm.EmbeddingLocation.DEVICE
    specs, place = [(20, 4), (30, 8)], (location, fbgemm.ComputeDevice[device.upper()])
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*spec, *place) for spec in specs], optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.1
    )
    tables = [embank.Table(f"t{number}", *spec) for number, spec in enumerate(specs)]
    bank = embank.EmbeddingBank(tables, optimizer=embank.RowwiseAdagrad(0.1), device=device)
    for step in range(6):
        if step == 3:
            run_from_the_manual("split_optimizer", module=module, bank=bank)
        batch = make_batch(["a", "b"], device=device)
        for each in (module, bank)[: 1 + (step >= 3)]:
            each(batch.values(), batch.offsets()).sin().sum().backward()
    assert_close([bank.weight(name) for name in bank.table_names], module.split_embedding_weights())


def test_two_ranks_train_as_one(device, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    job = [Path(__file__).with_name("ranks_job.py"), device, tmp_path]
    with subprocess.Popen([*torchrun, *job], env=os.environ | loopback) as launcher:
        try:
            assert launcher.wait(timeout=300) == 0
        finally:
            launcher.terminate()  # unlike a kill, this lets it end its ranks
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]
