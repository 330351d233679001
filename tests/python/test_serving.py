"""The serving bank from Python: against the bank that exported, and against PyTorch's quantized operators."""

import os
import pickle
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import embank
from embank.serving import ServingBank, export_checkpoint, read_extras

ROOT = Path(__file__).parents[2]
MOVIELENS = ROOT.parent / "shared/data/movielens"
TABLES = [embank.Table("user", 50, 5), embank.Table("item", 70, 16)]
FEATURES = [
    embank.Feature("user", "user"),
    embank.Feature("seen", "item", "mean", padding_idx=-1),
    embank.Feature("order", "item", "none"),
]
POOLED = ["user", "seen"]


def random_bags(count, rows, longest=6):
    lengths = torch.randint(longest + 1, (count,))
    return torch.randint(rows, (int(lengths.sum()),)), torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


@pytest.fixture
def bank(tmp_path):
    bank = embank.EmbeddingBank(TABLES, FEATURES, optimizer=embank.SGD(lr=0.5), device="cpu", track_changes=True)
    bank.export(tmp_path / "full", extras={"note": b"text"})
    return bank


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_pytorchs_operators_read_the_rows_and_agree(dtype, device, tmp_path):
    name = {"int8": "byte", "int4": "4bit"}[dtype]
    look_up = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets")
    dims = [1, 2, 7, 16, 33, 128, 250]
    tables = [embank.Table(f"t{dim}", 300, dim, init={"normal": 1}) for dim in dims]
    embank.EmbeddingBank(tables, device="cpu").export(tmp_path, dtype=dtype)
    stored = {key: value for file in tmp_path.glob("*.safetensors") for key, value in load_file(file).items()}
    served = ServingBank(tmp_path, device)
    for dim in dims:
        for longest, weighted in (1, False), (40, False), (40, True), (900, False):
            ids, offsets = random_bags(9, 300, longest)
            weights = torch.rand(len(ids)) if weighted else None
            wanted = look_up(
                stored[f"t{dim}.weight"], ids, offsets, per_sample_weights=weights, include_last_offset=True
            )
            got = served(
                ids.numpy(), offsets.numpy(), None if weights is None else weights.numpy(), features=[f"t{dim}"]
            )
            torch.testing.assert_close(torch.from_numpy(got), wanted[:, :dim], rtol=0, atol=3e-6 * (longest - 1))


@pytest.mark.parametrize(("rows", "dim"), [(90, 157), (20_000, 128)])
def test_every_instruction_set_gives_the_same_bits(rows, dim, tmp_path, monkeypatch):
    dtypes = ["f32", "f16", "bf16", "int8", "int4"]
    tables = [embank.Table(dtype, rows, dim, init={"normal": 1}) for dtype in dtypes]
    embank.EmbeddingBank(tables, device="cpu").export(tmp_path, dtype={dtype: dtype for dtype in dtypes})
    ids, offsets = random_bags(5 * 8, rows, 600)
    weights, outputs = torch.rand(len(ids)), []
    for instructions in "avx512", "avx2", "portable":
        monkeypatch.setenv("EMBANK_CPU_ISA", instructions)
        outputs.append(ServingBank(tmp_path)(ids, offsets, weights))
    assert torch.equal(outputs[0], outputs[1])
    assert torch.equal(outputs[0], outputs[2])


class Jagged:
    def __init__(self, keys, values, offsets, weights=None):
        self.keys, self.values, self.offsets = lambda: keys, lambda: values, lambda: offsets
        self.weights_or_none = lambda: weights


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_every_form_of_a_batch_gives_the_banks_output(library, bank, device, tmp_path):
    def of(values, dtype=torch.int64):
        tensor = torch.tensor(values, dtype=dtype)
        return tensor.numpy() if library == "numpy" else tensor.to(device)

    served = ServingBank(tmp_path / "full", device)
    ids, offsets, ones = [3, 4, 9, 69, 1, 2], [0, 1, 2, 4, 6], [1.0] * 6
    with torch.no_grad():
        wanted = bank(torch.tensor(ids), torch.tensor(offsets), features=POOLED)
        rows = bank(torch.tensor(ids), torch.tensor([0, 2, 6]), features=["order"])
    user, seen = of(ids[:2]), of(ids[2:], torch.int32)
    for arguments, keywords in [
        ([of(ids), of(offsets, torch.int32)], {}),
        ([of([value for value in ids for _ in range(2)])[::2], of(offsets), of(ones, torch.float16)], {}),
        ([of(ids)], {"lengths": of([[1, 1], [2, 2]], torch.int32)}),
        ([[user, seen.reshape(2, 2)]], {}),
        ([{"seen": seen, "user": user, "other": user}, {"seen": of([0, 2])}], {}),
        ([[user, seen], None, {"user": of(ones[:2], torch.float64)}], {"lengths": [None, of([2, 2])]}),
        ([Jagged(POOLED, of(ids), of(offsets))], {}),
        (
            [
                Jagged(
                    ["seen", "x", "user"],
                    of([*ids[2:], 0, *ids[:2]]),
                    of([0, 2, 4, 5, 5, 6, 7]),
                    of([*ones, 1], torch.float32),
                )
            ],
            {},
        ),
    ]:
        got = served(*arguments, **keywords, features=POOLED)
        assert type(got) is type(user)
        torch.testing.assert_close(torch.as_tensor(got).cpu(), wanted)
    named = served(of(ids), of(offsets), features=POOLED, as_dict=True)
    torch.testing.assert_close(torch.as_tensor(named["seen"]).cpu(), wanted[:, 5:])
    named = served(of(ids), of([0, 2, 6]), features=["order"], as_dict=True)
    assert torch.equal(torch.as_tensor(named["order"]).cpu(), rows)
    assert served(of([]), of([0]), features=POOLED).shape == (0, 21)

    wide = of([[7.0] * 30] * 2, torch.float16)
    served(of(ids), of(offsets), features=POOLED, out=wide[:, 3:24], wait=False)
    torch.testing.assert_close(torch.as_tensor(wide).cpu(), torch.nn.functional.pad(wanted, (3, 6), value=7).half())


def test_mistakes_are_named(bank, tmp_path):
    served = ServingBank(tmp_path / "full", output_dtype=np.float16)
    ids, offsets = np.array([1, 2]), np.array([0, 1, 2])
    for error, text, arguments, keywords in [
        (embank.BadBatchError, 'feature "seen", sample 0: id 70 is outside', [np.array([1, 70]), offsets], {}),
        (embank.BadBatchError, "offset", [ids], {"lengths": np.array([3, -1])}),
        (embank.BadBatchError, "offset", [[ids, ids], [None, np.array([1, 2])]], {}),
        (embank.BadBatchError, "do not add up", [[ids, ids]], {"lengths": [np.array([1, 0]), None]}),
        (TypeError, "must be a NumPy array, not Tensor", [ids, torch.tensor(offsets)], {}),
        (TypeError, "has dtype float64", [ids / 1, offsets], {}),
        (TypeError, "a NumPy array or a tensor, not int", [[1, 2]], {}),
        (ValueError, "2 features need", [ids, offsets[:2]], {}),
        (ValueError, "per_sample_weights has shape", [ids, offsets, np.ones(3)], {}),
        (
            ValueError,
            "requires a gradient",
            [torch.tensor(ids), torch.tensor(offsets), torch.ones(2).requires_grad_()],
            {},
        ),
        (KeyError, "no ids for the features", [{"user": ids}], {}),
        (KeyError, "'sen'", [{"user": ids, "seen": ids}, {"sen": ids}], {}),
        (ValueError, "out has shape", [ids, offsets], {"out": np.empty((1, 20), np.float32)}),
        (ValueError, "side by side", [ids, offsets], {"out": np.empty((1, 42), np.float32)[:, ::2]}),
        (ValueError, "separate calls", [ids, offsets], {"features": None}),
    ]:
        with pytest.raises(error, match=text):
            served(*arguments, **{"features": POOLED, **keywords})
    assert served(ids, offsets, features=POOLED).dtype == np.float16
    with pytest.raises(TypeError, match="NumPy has no bf16"):
        ServingBank(tmp_path / "full", output_dtype=torch.bfloat16)(ids, offsets, features=POOLED)
    with pytest.raises(ValueError, match="device must be"):
        ServingBank(tmp_path / "full", "gpu")
    with pytest.raises(TypeError, match="open its folder"):
        pickle.dumps(served)
    served.close()
    with pytest.raises(embank.EmbankError, match="closed"):
        served(ids, offsets, features=POOLED)


@pytest.mark.parametrize("dtype", ["bf16", "int8", "int4"])
def test_deltas_give_the_bits_of_a_fresh_export(dtype, device, tmp_path):
    keys = embank.Keys(max_rows=40, evict="lru")
    tables = [embank.Table("plain", 200, 9, max_norm=0.5), embank.Table("keyed", 8, 12, keys=keys)]
    bank = embank.EmbeddingBank(tables, optimizer=embank.Adagrad(lr=0.1), device="cpu", track_changes=True)
    bank.export(tmp_path / "full", dtype=dtype)
    served, every_id = ServingBank(tmp_path / "full", device), [np.arange(200), np.arange(200)]
    with ThreadPoolExecutor(3) as threads:
        for _ in range(8):
            bank(*random_bags(2 * 4, 200)).square().sum().backward()
            bank.export(tmp_path / "delta", changes=True, overwrite=True)
            lookups = [threads.submit(served, every_id) for _ in range(6)]
            served.apply(tmp_path / "delta")
            assert all(np.isfinite(lookup.result()).all() for lookup in lookups)
    assert bank.key_stats("keyed").evicted > 0
    assert served.table("keyed").rows == len(bank.keys("keyed"))
    assert served.generation in (tmp_path / "delta/manifest.json").read_text()
    bank.export(tmp_path / "fresh", dtype=dtype)
    assert served(every_id).tobytes() == ServingBank(tmp_path / "fresh", device)(every_id).tobytes()


def test_a_large_export_is_verified_and_read_to_its_last_row(device, tmp_path):
    """It is large enough for several threads to verify, and for a GPU to upload in parts."""
    bank = embank.EmbeddingBank([embank.Table("t", 70_001, 250)], device="cpu")
    bank.export(tmp_path)
    assert np.array_equal(ServingBank(tmp_path, device)([np.arange(70_001)]), bank.weight("t").numpy())
    (path,) = tmp_path.glob("*.safetensors")
    for place in 600_000, 1_100_000, -1:
        stored = np.memmap(path, mode="r+")
        stored[place] ^= 1
        with pytest.raises(embank.EmbankError, match="checksum"):
            ServingBank(tmp_path, device)
        stored[place] ^= 1


def test_a_server_outlives_a_large_delta_for_which_the_system_grants_no_thread_and_no_memory(tmp_path):
    bank = embank.EmbeddingBank(
        [embank.Table("t", 34_000, 256, init={"constant": 1})], device="cpu", track_changes=True
    )
    bank.export(tmp_path / "full")
    bank.weight("t")[:] = 2
    bank.export(tmp_path / "delta", changes=True)
    program = """
import pathlib, re, resource, threading, embank.serving, numpy
served, usual = embank.serving.ServingBank("full"), resource.getrlimit(resource.RLIMIT_DATA)
def apply():
    used = int(re.search(r"VmData:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10
    for limit in used + (4 << 20), usual[0]:  # the first leaves no room for a thread's stack
        resource.setrlimit(resource.RLIMIT_DATA, (limit, usual[1]))
        try:
            served.apply("delta")
        except MemoryError:
            print("refused")
        print(served([numpy.array([33_999])])[0, 0])
threading.Thread(target=apply).start()
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, text=True, timeout=120, env=os.environ | {"OMP_NUM_THREADS": "2"}
    )
    assert printed.split() == ["refused", "1.0", "2.0"]


def test_a_forked_workers_delta_changes_neither_its_parent_nor_the_files(bank, tmp_path):
    before = bank.weight("user")[7].tolist()
    bank.weight("user")[7] = 1
    bank.export(tmp_path / "delta", changes=True)
    program = """
import os, embank.serving, numpy
def show(bank):
    print(bank([numpy.array([7])], features=["user"])[0].tolist(), flush=True)
served = embank.serving.ServingBank("full")
if os.fork() == 0:
    served.apply("delta")
    show(served)
else:
    os.wait()
    show(served)
    show(embank.serving.ServingBank("full"))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True, timeout=120)
    assert printed.splitlines() == [str([1.0] * 5), str(before), str(before)]


def test_an_unseen_id_reads_what_it_reads_in_training(device, tmp_path):
    options = [{}, {"init": {"normal": 2}, "dtype": "f16"}, {"init": {"uniform": 1}, "max_norm": 0.7, "dtype": "bf16"}]
    tables = [embank.Table(f"t{t}", 4, 21, keys=embank.Keys(), **chosen) for t, chosen in enumerate(options)]
    bank = embank.EmbeddingBank(tables, device="cpu", seed=5)
    bank.export(tmp_path, dtype="int4")
    ids = np.array([0, 5, 2**63, 2**64 - 1], np.uint64)
    with torch.no_grad():
        wanted = bank([torch.from_numpy(ids.view(np.int64))] * 3)
    assert torch.equal(
        torch.from_numpy(ServingBank(tmp_path, device)([ids, ids, pickle.loads(pickle.dumps(ids))])), wanted
    )


def test_a_queued_lookup_follows_its_stream_and_marks_bad_bags(bank, gpu, tmp_path):
    served, stream = ServingBank(tmp_path / "full", gpu), torch.cuda.Stream()
    ids, offsets = torch.zeros(2, dtype=torch.int64, device=gpu), torch.arange(3, device=gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        ids[1:].fill_(70)
        output = served(ids, offsets, features=POOLED, wait=False)
    stream.synchronize()
    assert output.isnan().tolist() == [[False] * 5 + [True] * 16]


def test_a_process_serves_without_pytorch_and_after_a_fork(bank, device, tmp_path):
    bank.save(tmp_path / "saved")
    program = f"""
import os, sys
sys.modules["torch"] = None
import embank.serving, numpy
embank.serving.export_checkpoint("saved", "exported")
served = embank.serving.ServingBank("exported", {device!r})
if {device == "cpu"} and os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
print(served([numpy.array([7])], features=["user"])[0].tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True, timeout=120)
    assert printed.strip() == str(bank.weight("user")[7].tolist())
    assert read_extras(tmp_path / "full", ["note"]) == {"note": b"text"}
    export_checkpoint(tmp_path / "saved", tmp_path / "small", dtype={"item": "int4"})
    assert ServingBank(tmp_path / "small").table("item") == embank.serving.ServedTable(70, 16, "int4", 70 * 12, 0)


@pytest.fixture
def example_aucs(device, monkeypatch, capsys):
    def run(train, test):
        monkeypatch.syspath_prepend(ROOT / "examples/serving")
        monkeypatch.setattr(sys, "argv", ["train.py", str(train), str(test), f"--device={device}"])
        runpy.run_path(str(ROOT / "examples/serving/train.py"), run_name="__main__")
        aucs = {name: float(auc) for name, auc in re.findall(r"(.*): AUC ([0-9.]+)", capsys.readouterr().out)}
        assert aucs["half an epoch, int8"] < aucs["two epochs, by a delta"] == aucs["two epochs, int8"]
        assert aucs["two epochs, int8"] >= aucs["two epochs, f32"] - 0.001
        return aucs

    return run


def test_the_example_goes_the_whole_way_on_a_planted_signal(example_aucs, tmp_path):
    for name, count in ("train.csv", 10000), ("test.csv", 1000):
        users, movies = torch.randint(100, (2, count)).tolist()
        rows = [
            f"{int(user % 5 + movie % 5 > 4)},,,{user},{movie},,a|b,,\n"
            for user, movie in zip(users, movies, strict=True)
        ]
        (tmp_path / name).write_text(
            "label,rated_before,liked_before,user,movie,year,genres,title,history\n" + "".join(rows)
        )
    assert example_aucs(tmp_path / "train.csv", tmp_path / "test.csv")["two epochs, int4"] > 0.9


@pytest.mark.skipif(not MOVIELENS.exists(), reason="no MovieLens data")
def test_the_example_goes_the_whole_way_on_movielens(example_aucs):
    assert example_aucs(MOVIELENS / "train.csv.gz", MOVIELENS / "test.csv.gz")["two epochs, int8"] >= 0.785
