"""A bank stays right whenever Python collects garbage, delivers a signal, switches threads or forks."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
import types
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGINT

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import embank
from embank import _abi
from twins import counting_bank, in_a_child, look_up, rows_of

PACKAGE = str(Path(embank.__file__).parent)
SEQUENCES = int(os.environ.get("EMBANK_EXAMPLES", 60)) // 2


@pytest.fixture(autouse=True)
def ctrl_c():
    """Whatever started the tests may have had SIGINT ignored."""
    previous = signal.signal(SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(SIGINT, previous) is signal.default_int_handler


@contextmanager
def at_call(number, disturb):
    """Calls `disturb` at the package's `number`th start of a function or return from C, where Python runs handlers."""
    remaining = iter(range(number, -1, -1))

    def watch(frame, event, _):
        is_ours = frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name != "__del__"
        if is_ours and event in ("call", "c_return") and next(remaining, None) == 0:
            disturb()

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


class Sequence:
    """Random calls on a bank with SGD at whole-number rates, beside the rows that they should give."""

    def __init__(self, rng, device, fused):
        self.rng, self.bank = rng, counting_bank(device, embank.SGD(1), fused=fused)
        self.rows, self.pending = torch.arange(1.0, 9), torch.zeros(8)
        self.graphs, self.rate = [], 1

    def forward(self):
        ids = torch.tensor(self.rng.choices(range(8), k=self.rng.randint(1, 20)))
        batch, way = [ids.to(self.bank.device)], self.rng.choice(["plain", "plain", "prepared", "recomputed"])
        if way == "recomputed":
            output = checkpoint(self.bank, batch, use_reentrant=False)
        else:
            output = self.bank(self.bank.prepare(batch) if way == "prepared" else batch)
        assert output[:, 0].tolist() == self.rows[ids].tolist()
        self.graphs.append((output.sum(), ids.bincount(minlength=8)))

    def evaluate(self):
        with torch.no_grad():
            assert look_up(self.bank, *range(8))[:, 0].tolist() == self.rows.tolist()

    def leave_a_graph_to_the_collector(self):
        cycle = [self.graphs.pop()] if self.graphs else []
        cycle.append(cycle)

    def backward(self):
        self.rng.shuffle(self.graphs)
        chosen, retains = self.graphs[:2], self.rng.random() < 0.3
        self.graphs = self.graphs if retains else self.graphs[2:]
        if chosen:
            self.pending = self.pending + sum(counts for _, counts in chosen)
            sum(loss for loss, _ in chosen).backward(retain_graph=retains)
            if self.bank.fused:
                self.apply()

    def apply(self):
        self.rows, self.pending = self.rows - self.rate * self.pending, torch.zeros(8)

    def step(self):
        if not self.bank.fused:
            self.bank.optimizer.step()
            self.apply()

    def clear(self):
        self.rng.choice([self.bank, self.bank.optimizer]).zero_grad(set_to_none=self.rng.random() < 0.5)
        self.pending = torch.zeros(8)

    def set_rate(self):
        self.rate = self.bank.optimizer.param_groups[0]["lr"] = self.rng.randint(1, 3)

    def recover(self):
        """An interrupted update has happened whole or not at all. Clearing the gradient leaves nothing of it."""
        assert rows_of(self.bank) in (self.rows.tolist(), (self.rows - self.rate * self.pending).tolist())
        self.rows = torch.tensor(rows_of(self.bank))
        self.clear()
        self.set_rate()


def test_random_calls_with_collections_and_signals_at_random_points(device, fused):
    calls = ["forward"] * 4 + ["backward"] * 3 + ["step"] * 2
    calls += ["evaluate", "leave_a_graph_to_the_collector", "clear", "set_rate"]
    interruptions = 0
    for seed in range(SEQUENCES):
        rng = random.Random(seed)
        sequence, history = Sequence(rng, device, fused), []
        for call in rng.choices(calls, k=40):
            disturbances = {"nothing": int, "gc": lambda: gc.collect(1), "signal": lambda: signal.raise_signal(SIGINT)}
            name, point = rng.choice(list(disturbances)), int(2 ** rng.uniform(0, 9)) - 1
            history.append((call, name, point))
            try:
                with at_call(point, disturbances[name]):
                    getattr(sequence, call)()
            except KeyboardInterrupt:
                interruptions += 1
                sequence.recover()
            assert rows_of(sequence.bank) == sequence.rows.tolist(), (seed, history)
    assert interruptions > SEQUENCES


def test_a_lookup_that_was_lent_again_too_soon_trains_the_right_rows(device, fused):
    """A collection in another thread can take a live graph for garbage, and then runs the finalizers in it."""
    bank = counting_bank(device, embank.SGD(1), fused=fused)
    first = look_up(bank, 0)
    for flight in [each for each in gc.get_objects() if type(each).__name__ == "Flight"]:
        getattr(flight, "__del__", int)()
        with suppress(AttributeError):
            flight.lookup._borrower = None
    (first + look_up(bank, 7)).sum().backward()
    bank.optimizer.step()
    assert rows_of(bank) == [0, 2, 3, 4, 5, 6, 7, 7]


@pytest.mark.parametrize("call", ["save", "load", "load_weights"])
def test_a_signal_waits_for_the_end_of_a_checkpoint(call, tmp_path):
    saved, bank = counting_bank("cpu", embank.SGD(2)), counting_bank("cpu", embank.SGD(1))
    saved.save(tmp_path)
    path, reports = next(tmp_path.glob("*.safetensors")) if call == "load_weights" else tmp_path, []

    def progress(done, total):
        signal.raise_signal(SIGINT)
        reports.append(done == total)

    with pytest.raises(KeyboardInterrupt):
        getattr(bank, call)(path, progress=progress)
    assert reports[-1]
    look_up(bank, 0).sum().backward()
    assert 1 - rows_of(bank)[0] == bank.optimizer.param_groups[0]["lr"] == (2 if call == "load" else 1)


def test_ctrl_c_as_the_library_returns_leaves_nothing_to_a_cleared_gradient(monkeypatch):
    """A signal that arrives during a call of the library is handled at its return."""
    bank, accumulate = counting_bank("cpu", embank.SGD(1), fused=False), _abi.lib.embank_accumulate
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_abi.lib, "embank_accumulate", lambda *args: (accumulate(*args), signal.raise_signal(SIGINT))[0])
        look_up(bank, 0).sum().backward()
    bank.zero_grad()
    look_up(bank, 7).sum().backward()
    bank.optimizer.step()
    assert rows_of(bank) == [1, 2, 3, 4, 5, 6, 7, 7]


def test_a_failed_backward_leaves_nothing_pending(device):
    bank = counting_bank(device, embank.SGD(1), fused=False)
    failing = torch.ones(1, device=device, requires_grad=True).clone()
    failing.register_hook(lambda _: signal.raise_signal(SIGINT) if device == "cpu" else 1 / 0)
    with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        (failing + look_up(bank, 0)).sum().backward()
    look_up(bank, 7).sum().backward()
    bank.optimizer.step()
    assert rows_of(bank) == [1, 2, 3, 4, 5, 6, 7, 7]


@pytest.mark.parametrize("checkpointing", [None, "not reentrant", "reentrant", "nested"])
def test_a_backward_does_not_share_the_fate_of_another_thread(device, checkpointing):
    bank, inside, go_on = counting_bank(device, embank.SGD(1)), threading.Event(), threading.Event()
    if device == "cpu":
        bank._trainer._passes._thread = types.SimpleNamespace()  # as on a GPU, where one thread serves every backward()

    def read(row, gain):
        def look(gain):
            return look_up(bank, row) * gain

        def in_a_checkpoint(gain):
            return checkpoint(look, gain, use_reentrant=checkpointing != "not reentrant")

        if checkpointing == "nested":
            return checkpoint(in_a_checkpoint, gain.to(device), use_reentrant=True)
        return (in_a_checkpoint if checkpointing else look)(gain.to(device))

    def fail(_):
        inside.set()
        go_on.wait()
        raise MemoryError

    def failing_backward():
        dense = torch.ones(1, requires_grad=True).clone()
        dense.register_hook(fail)
        with pytest.raises(MemoryError):
            read(0, dense).sum().backward()

    other = threading.Thread(target=failing_backward)
    other.start()
    inside.wait()
    read(7, torch.ones(1, requires_grad=True)).sum().backward()
    seen = rows_of(bank)
    go_on.set()
    other.join()
    assert seen == rows_of(bank) == [1, 2, 3, 4, 5, 6, 7, 7]


@pytest.mark.parametrize("outer_is_reentrant", [True, False])
@pytest.mark.parametrize("inner_is_reentrant", [True, False])
def test_checkpoints_inside_checkpoints_make_one_update(device, outer_is_reentrant, inner_is_reentrant):
    bank, gain = counting_bank(device, embank.Adagrad(1)), torch.ones(1, device=device, requires_grad=True)

    def inner(gain):
        return checkpoint(lambda gain: gain * look_up(bank, 0), gain, use_reentrant=inner_is_reentrant)

    nested = [checkpoint(inner, gain, use_reentrant=outer_is_reentrant) for _ in range(2)]
    (look_up(bank, 0) + inner(gain) + sum(nested)).sum().backward()
    assert bank.state("t")["sum"][0].tolist() == [16] * 4


def test_a_forked_worker_can_look_up():
    ids, bank = torch.randint(1000, (2048, 20)), embank.EmbeddingBank([embank.Table("t", 1000, 64)], threads=2)
    stand_in = embank.nn.EmbeddingBag(1000, 64)

    @torch.no_grad()
    def outputs():
        return bank([ids]), stand_in(ids)

    expected = outputs()
    in_a_child(lambda: torch.testing.assert_close(outputs(), expected))


def test_lookups_of_ever_new_features_are_not_all_kept():
    names, rng = [f"f{number}" for number in range(12)], random.Random(0)
    bank, ids = embank.EmbeddingBank([embank.Table(name, 3, 2) for name in names]), torch.tensor([1])
    held = bank(dict.fromkeys(names, ids))
    for _ in range(100):
        bank([ids] * 9, features=rng.sample(names, 9)).sum().backward()
    assert len(bank._trainer.tables.lookups) < 16
    held.sum().backward()


ON_ANOTHER_ALLOCATOR = """
import torch, embank
banks = [embank.EmbeddingBank([embank.Table(name, 4, 4)], device="cuda") for name in ("dropped", "kept")]
good, bad, offsets = (torch.tensor(values, device="cuda") for values in ([0], [99], [0, 1]))

not_owned = torch.from_dlpack(torch.cat([bad, good])[1:].__dlpack__())
assert torch.equal(banks[0](banks[0].prepare(not_owned, offsets)), banks[0](good, offsets))
print("prepared")

for ids in good, good, bad:
    torch.cuda._sleep(10**9 if ids is bad else 0)
    for bank in banks:
        bank(ids, offsets).sum().backward()
del banks[0]
"""


def test_memory_that_pytorch_does_not_own_and_faults_at_the_end(gpu):
    """Both need a process of their own."""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    run = subprocess.run([sys.executable, "-c", ON_ANOTHER_ALLOCATOR], env=environment, capture_output=True, text=True)
    assert run.stdout == "prepared\n", run.stderr
    for name in "dropped", "kept":
        assert f'id 99 is outside the 4 rows of table "{name}"' in run.stderr, run.stderr
