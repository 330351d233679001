"""Recorded batches: Python and the trainer write them, and embank-bench replays them."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import embank

PROGRAMS = Path(os.environ.get("EMBANK_BIN", ""))
pytestmark = pytest.mark.skipif(not (PROGRAMS / "embank-bench").is_file(), reason="embank-bench is not built")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "batches.safetensors"


def bench(file, *options, status=0, **table):
    config = file.with_name("model.json")
    tables = [{"name": name, "rows": 1000, "dim": 4} | table for name in ("user", "item")]
    config.write_text(json.dumps({"tables": tables, "dlrm": {"batch_size": 4}}))
    command = [PROGRAMS / "embank-bench", config, "--batches", file, "--json", "--device", "cpu", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert result.returncode == status, result.stderr
    return result.stderr if status else json.loads(result.stdout)


def test_every_form_of_a_batch_gives_one_file(file):
    ids, offsets, weights = torch.tensor([1, 2, 3, 4, 5, 6]), torch.tensor([0, 1, 2, 4, 6]), torch.arange(6.0)
    weights[:2] = 1
    names, items = ["user", "item"], ids[2:].view(2, 2)
    keyed = SimpleNamespace(keys=lambda: names, values=lambda: ids, offsets=lambda: offsets)
    keyed.weights_or_none = lambda: weights
    forms = [
        (ids, offsets, weights),
        keyed,
        [{"item": items, "user": ids[:2], "label": weights}, None, {"item": weights[2:].view(2, 2).double()}],
        ({"user": ids[:2], "item": ids[2:].int()}, {"item": torch.tensor([0, 2])}, {"item": weights[2:]}),
    ]
    assert embank.record_batches(file, forms * 2, names, limit=4) == 4
    assert json.loads(safe_open(file, "pt").metadata()["features"]) == names
    parts = {"indices": ids, "offsets": offsets, "weights": weights}
    wanted = {f"{number}.{name}": part for number in range(4) for name, part in parts.items()}
    torch.testing.assert_close(load_file(file), wanted)

    with pytest.raises(ValueError, match="batch 1: there are no ids for feature 'item'"):
        embank.record_batches(file, [{"user": ids, "item": ids}, {"user": ids}])
    with pytest.raises(ValueError, match="batch 0: feature 'item' has 2 bags, but 'user' has 6"):
        embank.record_batches(file, [{"user": ids, "item": items}])
    with pytest.raises(TypeError, match=r"batch 0: indices must be a torch\.Tensor, not ndarray"):
        embank.record_batches(file, [(ids.numpy(), offsets)])
    with pytest.raises(TypeError, match=r"batch 0: weights must be a torch\.Tensor, not list"):
        embank.record_batches(file, [(ids, offsets, weights.tolist())])
    with pytest.raises(TypeError, match="features must be a list of names"):
        embank.record_batches(file, [{"user": ids}], "user")
    with pytest.raises(IsADirectoryError, match="it is a folder"):
        embank.record_batches(file.parent, forms)
    with pytest.raises(FileNotFoundError, match=r"there is no folder .*absent$"):
        embank.record_batches(file.parent / "absent" / file.name, forms)
    torch.testing.assert_close(load_file(file), wanted)
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize("device", DEVICES)
def test_the_cache_figures_are_those_of_the_recorded_ids(file, device):
    """Each batch has the same 8 items, and 8 users that no other batch has. The short last batch is left out."""
    samples = [{"item": torch.tensor([n % 8] * 3), "user": n} for n in range(20 * 8 + 3)]
    embank.record_batches(file, torch.utils.data.DataLoader(samples, batch_size=8))
    report = bench(file, "--device", device, "--repeats", "1", placement="cached", cache_rows=500)
    assert (report["indices"], report["distinct_rows"], report["recorded_batches"]) == (32, 16, 20)
    assert (report["cache"]["hits"], report["cache"]["misses"]) == (8, 8)
    assert report["checked_values"] > 0 and report["step_us"] > 0


def test_a_recording_too_short_to_warm_a_cache_is_refused(file):
    embank.record_batches(file, [{"user": torch.tensor([n]), "item": torch.tensor([n])} for n in range(15)])
    assert "needs at least 16 full batches" in bench(file, status=2, placement="cached", cache_rows=500)
    on_host = bench(file, "--repeats", "1", placement="host")["cache"]
    assert (on_host["hits"], on_host["misses"]) == (0, 2)


def test_the_plan_follows_the_recorded_bags(file):
    def lookup_bytes(length):
        embank.record_batches(file, [{"item": torch.zeros(64, length, dtype=torch.int32), "user": torch.arange(64)}])
        ranks = bench(file, "--plan", "2", sharding="table")["ranks"]
        return {rank["tables"][0]["name"]: rank["lookup_bytes"] for rank in ranks}

    short, long = lookup_bytes(1), lookup_bytes(50)
    assert short["user"] == short["item"]
    packing = long["user"] - short["user"]  # every rank packs its own samples' items, and only one looks them up
    assert 0 < packing < (long["item"] - short["item"]) / 5
    assert short["item"] < (long["item"] - packing) / 5


def test_a_file_that_does_not_fit_is_refused_with_the_batch_and_the_feature(file):
    good = {"indices": torch.tensor([1, 2, 3, 4]), "offsets": torch.arange(5)}
    cases = [
        ({"1.indices": [1, 2, 1000, 4]}, 'batch 1, feature "item", sample 0: id 1000 is outside the 1000 rows'),
        ({"1.offsets": [0, 2, 1, 3, 4]}, 'batch 1, feature "user", sample 1: the offsets 2 and 1'),
        ({"0.offsets": [0, 1, 2, 3, 5]}, 'batch 0, feature "item", sample 1: the offsets 3 and 5'),
        ({"1.offsets": [0, 1, 2, 3]}, "batch 1 has 4 offsets"),
        ({"0.offsets": [0, 1, 2]}, "batch 1 has 2 samples, and batch 0 has 1"),
        ({"1.weights": [1.0]}, "batch 1 has 1 weights for 4 indices"),
        ({"2.indices": [1]}, "batch 2 lacks"),
        ({"1.indices": [1.0]}, "are I32 or I64"),
        ({"1.indices": [[1, 2], [3, 4]]}, "its shape"),
        ({"user.weight": [1.0]}, "does not belong"),
        ({"features": ["user"]}, 'lack feature "item"'),
        ({"features": ["user", "item", "shop"]}, 'a feature "shop"'),
    ]
    for change, message in cases:
        metadata = {"features": json.dumps(change.pop("features", ["user", "item"]))}
        tensors = {f"{number}.{name}": part.clone() for number in range(2) for name, part in good.items()}
        save_file(tensors | {name: torch.tensor(values) for name, values in change.items()}, file, metadata)
        assert message in bench(file, status=2)
    whole = file.read_bytes()
    for size in 0, 20, len(whole) - 1:
        file.write_bytes(whole[:size])
        assert "batches.safetensors" in bench(file, status=2)


@pytest.mark.skipif(not (PROGRAMS / "embank-dlrm").is_file(), reason="embank-dlrm is not built")
def test_the_trainer_records_a_log(file):
    log = file.with_name("log.csv")
    log.write_text("label,user,item\n" + "".join(f"{n % 2},u{n},a|{n}\n" for n in range(10)))
    bench(file, status=2)  # which writes the configuration
    command = [PROGRAMS / "embank-dlrm", file.with_name("model.json"), "--train", log, "--record-batches", file]
    subprocess.run(command, check=True)
    tensors = load_file(file)
    values = ["u4", "u5", "u6", "u7", "a", "4", "a", "5", "a", "6", "a", "7"]
    assert tensors["1.indices"].tolist() == [embank.hash_text(value, 1000) for value in values]
    assert tensors["1.offsets"].tolist() == [0, 1, 2, 3, 4, 6, 8, 10, 12]
    report = bench(file, "--repeats", "1", "--max-rows", "7")
    assert (report["indices"], report["recorded_batches"]) == (12, 2)


def test_a_keyed_table_replays_any_id(file):
    ids = torch.tensor([-1, 2**62, 2**62 + 1000, -1])
    embank.record_batches(file, [{"user": ids + n, "item": ids} for n in range(3)])
    report = bench(file, "--repeats", "1", keys={}, rows=2)
    assert (report["indices"], report["distinct_rows"]) == (8, 6) and report["checked_values"] > 0
