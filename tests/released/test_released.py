"""What each release stored still opens, whole, and trains on as it did under that release."""

import copy
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from write import EXTRAS, KEYED_STEPS, joint_model, served_rows, state_of, train, train_keyed

import embank
from embank.serving import ServingBank, export_checkpoint, read_extras

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(params=RELEASES[1:], ids=lambda folder: folder.name)
def later_release(request):
    """The first had no keyed tables, exports, recorded batches or JointOptimizer."""
    return request.param


def program(name):
    path = Path(os.environ.get("EMBANK_BIN", "")) / name
    if not path.exists():
        pytest.skip(f"EMBANK_BIN has no {name}")
    return path


def assert_same_state(state, expected, **tolerance):
    """Nested dicts of tensors and other values. A later release may add keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same_state(state[key], value, **tolerance)
    elif isinstance(expected, list):
        for each, value in zip(state, expected, strict=True):
            assert_same_state(each, value, **tolerance)
    elif isinstance(expected, torch.Tensor):
        assert_close(state.clone(), expected, **tolerance)
    else:
        assert state == expected


def assert_trains_on(bank, release):
    saved = torch.load(release / "state.pt")
    for name in bank.table_names:
        assert torch.equal(bank.weight(name), saved["bank"][f"{name}.weight"])
        for part, values in bank.state(name).items():
            assert torch.equal(values, saved["optimizer"]["state"][name][part])
    assert [group["lr"] for group in bank.optimizer.param_groups] == [0.05, 0.3, 0.1, 0.1]
    train(bank)
    for name, expected in torch.load(release / "after-one-more-step.pt").items():
        assert_close(bank.weight(name).clone(), expected)


def test_a_checkpoint(release, tmp_path):
    folder = shutil.copytree(release / "checkpoint", tmp_path / "run")
    config = json.loads((release / "bank.json").read_text()) | {"seed": 0}
    bank = embank.EmbeddingBank.from_config(config, "cpu")
    assert bank.load(folder, extras=list(EXTRAS)) == EXTRAS
    assert_trains_on(bank, release)
    old_files = list(folder.glob("*.safetensors"))
    bank.save(folder, extras=EXTRAS)
    assert not any(path.exists() for path in old_files)


def test_a_bank_and_an_export_from_a_checkpoint(release, tmp_path):
    bank = embank.EmbeddingBank.from_checkpoint(release / "checkpoint", "cpu")
    assert_trains_on(bank, release)
    export_checkpoint(release / "trainer-checkpoint", tmp_path, "f32")
    bank = embank.EmbeddingBank.from_checkpoint(release / "trainer-checkpoint", "cpu")
    exported = load_file(next(tmp_path.glob("*.safetensors")))
    assert all(torch.equal(exported[f"{name}.weight"], bank.weight(name).float()) for name in ("a", "b"))


def test_a_configuration_and_state_dicts(release):
    bank, saved = embank.EmbeddingBank.from_config(release / "bank.json", "cpu"), torch.load(release / "state.pt")
    bank.load_state_dict(saved["bank"])
    bank.optimizer.load_state_dict(saved["optimizer"])
    bank.freeze("tag1")
    assert_trains_on(bank, release)


@pytest.mark.parametrize("name", ["fused", "deferred"])
def test_a_pickled_bank(release, name):
    bank = torch.load(release / f"{name}-bank.pt", weights_only=False)
    assert bank.fused == (name == "fused")
    assert_trains_on(copy.deepcopy(bank), release)
    assert_trains_on(bank, release)


def test_a_joint_optimizer(later_release):
    saved = torch.load(later_release / "joint-state.pt")
    model, optimizer = joint_model(embank.EmbeddingBank.from_config(later_release / "bank.json", "cpu", fused=False))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    model.bank.freeze("tag1")
    for each, its_optimizer in (model, optimizer), torch.load(later_release / "joint.pt", weights_only=False):
        assert_same_state({"model": each.state_dict(), "optimizer": its_optimizer.state_dict()}, saved, rtol=0, atol=0)
        assert its_optimizer.optimizers[-1] is each.bank.optimizer
        assert_trains_on(each.bank, later_release)


def keyed_bank_from(release, state_file):
    bank, saved = embank.EmbeddingBank.from_config(release / "keyed.json", "cpu"), torch.load(release / state_file)
    bank.load_state_dict(saved["bank"])
    bank.optimizer.load_state_dict(saved["optimizer"])
    return bank


def test_keyed_tables_go_on_admitting_and_evicting(later_release):
    for bank in (
        embank.EmbeddingBank.from_checkpoint(later_release / "keyed-checkpoint", "cpu"),
        torch.load(later_release / "keyed-bank.pt", weights_only=False),
        keyed_bank_from(later_release, "keyed-state.pt"),
    ):
        assert_same_state(state_of(bank), torch.load(later_release / "keyed-state.pt"), rtol=0, atol=0)
        evicted = [bank.key_stats(table).evicted for table in ("recent", "popular")]
        train_keyed(bank, range(KEYED_STEPS, KEYED_STEPS + 2))
        assert_same_state(state_of(bank), torch.load(later_release / "keyed-after-two-more-steps.pt"))
        assert bank.key_stats("recent").evicted > evicted[0] and bank.key_stats("popular").evicted > evicted[1]


def test_keyed_tables_that_two_ranks_saved(later_release):
    saved = torch.load(later_release / "keyed-ranks-state.pt")
    for bank in (
        embank.EmbeddingBank.from_checkpoint(later_release / "keyed-ranks-checkpoint", "cpu"),
        keyed_bank_from(later_release, "keyed-ranks-state.pt"),
    ):
        assert_same_state(state_of(bank), saved, rtol=0, atol=0)


def test_an_export_and_its_delta(later_release):
    expected = torch.load(later_release / "served.pt")
    assert read_extras(later_release / "export", list(EXTRAS)) == EXTRAS
    with ServingBank(later_release / "export") as served:
        assert_close(served_rows(served), expected["export"])
        served.apply(later_release / "delta")
        assert_close(served_rows(served), expected["delta"])
    assert not torch.equal(expected["export"], expected["delta"])


@pytest.mark.parametrize(("config", "batches", "count"), [("keyed", "batches", 3), ("trainer", "trainer-batches", 5)])
def test_recorded_batches(later_release, config, batches, count):
    options = ["--device", "cpu", "--json", "--repeats", "1", "--batches", later_release / f"{batches}.safetensors"]
    printed = subprocess.check_output([program("embank-bench"), later_release / f"{config}.json", *options])
    assert json.loads(printed)["recorded_batches"] == count


def predictions(path):
    return [float(line.split(",")[1]) for line in path.read_text().splitlines()[1:]]


def test_a_checkpoint_of_the_trainer(release, tmp_path):
    folder = shutil.copytree(release / "trainer-checkpoint", tmp_path / "run")
    options = ["--device", "cpu", "--resume", folder, "--save", folder, "--predictions", tmp_path / "final.csv"]
    subprocess.run([program("embank-dlrm"), release / "trainer.json", *options], check=True)
    assert predictions(tmp_path / "final.csv") == pytest.approx(predictions(release / "final.csv"), abs=1e-4)


def test_an_export_of_the_trainer(later_release, tmp_path):
    def model_in(folder):
        ids = torch.tensor([embank.hash_text(f"u{number}", rows) for rows in (20, 10, None) for number in range(9)])
        dense = bytearray(read_extras(folder, ["dlrm.parameters"])["dlrm.parameters"])
        with ServingBank(folder) as served:
            return served(ids, torch.arange(28)), torch.frombuffer(dense, dtype=torch.float32)

    options = ["--device", "cpu", "--resume", later_release / "trainer-checkpoint", "--export", tmp_path / "export"]
    subprocess.run([program("embank-dlrm"), later_release / "trainer.json", *options], check=True)
    assert_close(model_in(later_release / "trainer-export"), model_in(tmp_path / "export"), rtol=0, atol=1e-4)
