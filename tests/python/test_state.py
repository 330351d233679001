"""Making, copying, moving and restoring a bank."""

import copy
import gc
import io
import json
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close

import embank
from twins import assert_same_bits, counting_bank, make_bank, make_batch, make_twins, train

RULES = {
    "sgd": (embank.SGD(0.1), 0.2, {}),
    "adagrad": (embank.Adagrad(0.1, eps=0), 0.1, {"sum": (8, 4)}),
    "rowwise_adagrad": (embank.RowwiseAdagrad(0.1, eps=0), 0.1, {"sum": (8,)}),
    "adam": (embank.Adam(0.1, eps=0), 0.1, {"exp_avg": (8, 4), "exp_avg_sq": (8, 4)}),
    "rowwise_adam": (embank.RowwiseAdam(0.1, eps=0), 0.1, {"exp_avg": (8, 4), "exp_avg_sq": (8,)}),
}


@pytest.mark.parametrize("kind", RULES)
def test_optimizers(device, fused, kind):
    rule, change, shapes = RULES[kind]
    bank = counting_bank(device, rule, fused=fused)
    gradient = torch.tensor([[1.0, 0, 1, 0], [1, 2, 1, 2]], device=device)
    bank(torch.tensor([2, 2], device=device), torch.arange(3, device=device)).backward(gradient)
    bank.optimizer.step()
    assert bank.weight("t")[2].tolist() == pytest.approx([3 - change] * 4)
    assert {name: part.shape for name, part in bank.state("t").items()} == shapes


def test_from_config(device, tmp_path):
    config = {
        "seed": 2**63,
        "tables": [{"name": "t", "rows": 5, "dim": 3, "dtype": "bf16", "count": 2}],
        "optimizer": {"kind": "adam", "lr": 0.5},
        "output_dtype": "f16",
    }
    bank = embank.EmbeddingBank.from_config(config, device=device)
    (tmp_path / "bank.json").write_text(json.dumps(bank.config))
    assert_same_bits(bank, embank.EmbeddingBank.from_config(tmp_path / "bank.json", device))
    assert bank.feature_dims == {"t0": 3, "t1": 3}
    assert bank.weight("t1").dtype == torch.bfloat16
    assert bank(*make_batch(device, features=2, bag_length=0)).dtype == torch.float16


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: embank.EmbeddingBank([embank.Table("t", -1, 4)]), ValueError, "rows"),
        (lambda: embank.EmbeddingBank([embank.Table("t", 1, 4, dtype=torch.int8)]), ValueError, "dtype"),
        (lambda: embank.EmbeddingBank([embank.Table("t", 1, 4)] * 2), ValueError, '"t"'),
        (lambda: embank.EmbeddingBank([("t", 1, 4)]), TypeError, "embank.Table"),
        (lambda: embank.EmbeddingBank([]), ValueError, "table"),
        (lambda: embank.EmbeddingBank([embank.Table("t", 2**31 - 1, 2**20)]), MemoryError, "needs|needed"),
        (lambda: make_bank("cpu", embank.SGD(float("nan"))), ValueError, "lr"),
        (lambda: make_bank("cpu", "sgd"), TypeError, "optimizer"),
        (lambda: make_bank("meta"), ValueError, "meta"),
        (lambda: embank.EmbeddingBank.from_config({"tabels": []}), ValueError, "tabels"),
        (lambda: embank.EmbeddingBank.from_config("no-such-file.json"), OSError, "no-such-file"),
        (lambda: embank.EmbeddingBank.from_modules([torch.nn.Linear(1, 1)]), TypeError, "Linear"),
    ],
)
def test_bad_configurations_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("name", ["anchor", "optimizer", "device", "training", "weight"])
def test_a_table_may_be_named_as_an_attribute_of_its_bank(name):
    bank = embank.EmbeddingBank([embank.Table(name, 2, 1, init={"constant": 3})], optimizer=embank.SGD(1))
    bank.load_state_dict(through_torch_save(bank, weights_only=False).state_dict())
    bank([torch.tensor([1])]).sum().backward()
    assert bank.state_dict()[f"{name}.weight"].tolist() == [[3], [2]]


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def by_state_dicts(bank):
    other = make_bank(bank.device, embank.Adam(), fused=bank.fused).bfloat16()
    view = other.weight("user")
    other.load_state_dict(through_torch_save(bank.state_dict()))
    other.optimizer.load_state_dict(through_torch_save(bank.optimizer.state_dict()))
    assert torch.equal(view, bank.weight("user")), "not loaded in place"
    return other


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "torch.save", "state_dict"])
def test_a_copy_trains_on_with_the_same_bits(device, fused, way):
    bank, batch = make_bank(device, embank.Adam(0.1), fused=fused).bfloat16(), make_batch(device)
    train(bank, batch)
    bank.optimizer.param_groups[1]["lr"] = 0.3
    other = {
        "deepcopy": copy.deepcopy,
        "pickle": lambda bank: pickle.loads(pickle.dumps(bank)),
        "torch.save": lambda bank: through_torch_save(bank, weights_only=False),
        "state_dict": by_state_dicts,
    }[way](bank)
    for each in bank, other:
        each.optimizer.param_groups[0]["lr"] *= 2
        train(each, batch)
    assert_same_bits(bank, other)
    train(other, batch)
    assert not torch.equal(bank.weight("user"), other.weight("user"))


def test_state_dict_inside_a_model(device):
    model = make_twins(device, True)[0].model
    state = copy.deepcopy(model.state_dict())
    assert list(state) == ["sparse.user.weight", "sparse.item.weight", "dense.weight", "dense.bias"]
    assert [name for name, _ in model.sparse.named_parameters()] == ["anchor"]
    assert not list(model.buffers())
    with pytest.raises(RuntimeError, match=r"size mismatch for sparse\.item\.weight"):
        model.load_state_dict(state | {"sparse.user.weight": torch.zeros(30, 8), "sparse.item.weight": torch.zeros(1)})
    assert_close(model.state_dict(), state)
    state["sparse.other.weight"] = state.pop("sparse.user.weight")
    assert model.load_state_dict(state, strict=False) == (["sparse.user.weight"], ["sparse.other.weight"])


def test_state_of_another_optimizer_is_refused(device):
    with pytest.raises(ValueError, match="'user'"):
        make_bank(device).optimizer.load_state_dict(make_bank(device, embank.RowwiseAdagrad()).optimizer.state_dict())


def test_moving_keeps_the_state_and_the_optimizer(device, fused):
    moved, stayed = make_bank("cpu", embank.Adam(0.1), fused=fused), make_bank("cpu", embank.Adam(0.1), fused=fused)
    optimizer, batch = moved.optimizer, make_batch("cpu")
    for bank in moved, stayed:
        train(bank, batch)
    torch.nn.Sequential(moved).to(device, torch.float64)
    assert moved.optimizer is optimizer
    assert moved.weight("user").device.type == moved.anchor.device.type == device
    assert (moved.weight("user").dtype, moved.anchor.dtype) == (torch.float64, torch.float32)
    train(moved, [part.to(device) for part in batch])
    train(stayed, batch)
    assert_close(moved.to("cpu", torch.float32).state_dict(), stayed.state_dict())


def test_a_bank_converted_in_inference_mode_trains_later(fused):
    bank, other, batch = make_bank("cpu", fused=fused), make_bank("cpu", fused=fused).double(), make_batch("cpu")
    with torch.inference_mode():
        bank.double()(*batch)
    for each in bank, other:
        train(each, batch)
    assert_same_bits(bank, other)


def test_the_gradient_of_the_anchor_can_be_copied():
    bank = counting_bank("cpu", fused=False)
    bank([torch.tensor([0])]).sum().backward()
    copied = copy.deepcopy(bank.anchor.grad)
    bank.zero_grad(set_to_none=False)
    assert copied.tolist() == [2]


def test_map_location(gpu):
    bank = make_bank(gpu)
    loaded = through_torch_save(bank, weights_only=False, map_location="cpu")
    assert loaded.device.type == "cpu"
    assert_same_bits(bank, loaded)
    train(loaded, make_batch("cpu"))


def test_the_tables_live_exactly_as_long_as_what_points_into_them(device, fused):
    gc.disable()
    try:
        bank = counting_bank(device, embank.SGD(1), fused=fused)
        tables, view = weakref.ref(bank._trainer.tables), bank.weight("t")[3]
        output = bank(torch.tensor([0], device=device), torch.tensor([0, 1], device=device))
        del bank
        output.sum().backward()
        del output
        assert tables() is not None
        assert view.tolist() == [4] * 4
        del view
        assert tables() is None
    finally:
        gc.enable()


def test_lookups_are_reused(device, fused):
    bank, batch = make_bank(device, fused=fused), make_batch(device)
    losses = []
    for _ in range(20):
        losses.append(bank(*batch).sum())
        losses[-1].backward()
        bank.optimizer.step()
    assert len(bank._trainer.tables.lookups) == 1
