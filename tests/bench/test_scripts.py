"""The scripts of bench/. Speeds are planted or ignored here: only the scripts' own logic is tested."""

import importlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parents[2]
BENCH = Path(os.environ.get("EMBANK_BIN", ROOT / "build/bin")) / "embank-bench"
needs_program = pytest.mark.skipif(not BENCH.is_file(), reason="embank-bench is not built")


@pytest.fixture
def script(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module


def run_rules(script, monkeypatch, capsys, rules):
    monkeypatch.setattr(sys, "argv", ["sweep", "--json", "--device", "cpu", "--repeats", "1", "--bench", str(BENCH)])
    status = script("points").main("", rules)
    return status, json.loads(capsys.readouterr().out)["comparisons"]


@needs_program
def test_a_missed_limit_is_marked_and_fails_the_run(script, monkeypatch, capsys):
    points = script("points")
    small = points.Point("small", tables=2, rows=50, dim=3, batch_size=16)
    large = points.Point("large", tables=2, rows=50, dim=3, batch_size=160, padded=True, pooling="max")
    rules = [points.Rule(large, small, 10, ("indices",)), points.Rule(large, None, None)]
    status, rows = run_rules(script, monkeypatch, capsys, rules)
    assert (status, rows[0]["value"], rows[0]["baseline"]) == (0, 3200, 320)
    assert [(row["measure"], row["against"]) for row in rows[1:]] == [("forward_us", "PyTorch"), ("step_us", "PyTorch")]
    status, rows = run_rules(script, monkeypatch, capsys, [points.Rule(large, small, 9, ("indices",))])
    assert (status, rows[0]["holds"]) == (1, False)


@needs_program
def test_each_odd_table_is_run_beside_a_usual_one(script, monkeypatch, capsys, tmp_path):
    workload = {
        "tables": [{"name": "t", "count": 2, "rows": 50, "dim": 8}],
        "bench": {"batch_size": 16, "bag_length": 3},
    }
    (tmp_path / "tiny.json").write_text(json.dumps(workload))
    monkeypatch.setattr(script("points"), "STANDARD_WORKLOADS", tmp_path)
    sweep = script("sweep")
    rules = [
        sweep.odd_table_rule("tiny", name)._replace(measures=("indices", "weight_bytes")) for name in sweep.ODDITIES
    ]
    _, rows = run_rules(script, monkeypatch, capsys, rules)
    assert [(row["value"], row["baseline"]) for row in rows[::2]] == [(16 * 7, 16 * 7)] * len(rules)
    assert {row["point"]: row["value"] - row["baseline"] for row in rows[1::2]}["odd tiny dim 512"] == 1000 * 504 * 4


def test_the_sweeps_pairs_differ_tenfold_in_ids(script):
    for small, large in script("sweep").TENFOLD:
        ids = [point.tables * point.batch_size * point.bag_length for point in (small, large)]
        assert ids[1] == 10 * ids[0]


@pytest.mark.parametrize("module", ["sweep", "modes"])
def test_no_two_points_share_a_name_and_so_a_file(script, module):
    points = {point for rule in script(module).RULES for point in (rule.point, rule.other) if point}
    assert len({point.name for point in points}) == len(points)


def test_the_shipped_workloads_are_the_reference_ones(script, monkeypatch):
    reference = ROOT.parent / "shared/reference"
    if not reference.is_dir():
        pytest.skip("there is no ../shared")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(reference)
    for name, wanted in (script("workloads").WORKLOADS | script("workloads").MODEL_WORKLOADS).items():
        ours = script("workload").load(ROOT / f"config/bench/{name}.json")
        shapes = [(rows, dim, wanted.weight_dtype) for rows, dim in zip(wanted.rows, wanted.dims, strict=True)]
        lengths = wanted.bag_lengths or [{"max": 1000, "alpha": 1.5, "empty": 0.2}] * len(shapes)
        assert [(table.rows, table.dim, table.dtype) for table in ours.tables] == shapes
        assert [(f.bag_length, f.alpha) for f in ours.features] == [(length, wanted.alpha) for length in lengths]
        assert (ours.batch_size, ours.weighted) == (wanted.batch_size, wanted.weighted)
        assert (ours.output_dtype, ours.learned_weights) == (wanted.output_dtype, wanted.learn_weights)
        assert ours.optimizer == {"kind": wanted.optimizer} | wanted.options
        assert {feature.pooling for feature in ours.features} == {wanted.pooling}


def draw_chart(folder, *reports):
    paths = [folder / f"{number}.json" for number in range(len(reports))]
    for path, report in zip(paths, reports, strict=True):
        path.write_text(json.dumps(report))
    return subprocess.run([sys.executable, ROOT / "bench/chart.py", *paths], capture_output=True, text=True)


def test_the_chart_joins_reports_and_keeps_names_as_text(tmp_path):
    name = "<b>&é"
    ours = {"device": "card", "name": name, "step_us": 100}
    peers = {"workloads": [{"name": name, "fbgemm": {"step_us": 400}, "pytorch": None}]}
    svg = ElementTree.fromstring(draw_chart(tmp_path, ours, peers).stdout)
    assert {name, "Training step on card", "100 µs, 4.0 times", "400 µs"} <= {element.text for element in svg}
    embank, fbgemm = [float(bar.get("width")) for bar in svg.findall("{*}rect")[-2:]]
    assert embank == 4 * fbgemm


@needs_program
def test_a_name_with_control_characters_or_other_bytes_is_escaped(tmp_path):
    config = tmp_path / os.fsdecode(b"K\xf6ln\x1b[2J.json")
    config.write_text(json.dumps({"tables": [{"name": "t\x1b[2J", "rows": 9, "dim": 4, "placement": "auto"}]}))
    command = [BENCH, config, "--device", "cpu", "--repeats", "1"]
    timed = subprocess.run([*command, "--json"], capture_output=True, encoding="utf-8", check=True)
    planned = subprocess.run([*command, "--plan", "2"], capture_output=True, encoding="utf-8", check=True)
    assert "K\\xf6ln\\x1b[2J " in timed.stderr and "t\\x1b[2J" in planned.stdout
    assert "\x1b" not in timed.stdout + timed.stderr + planned.stdout
    report = json.loads(timed.stdout)
    chart = draw_chart(tmp_path, report, {"name": report["name"], "pytorch": {"step_us": 400}})
    assert "K\\xf6ln\\x1b[2J" in {element.text for element in ElementTree.fromstring(chart.stdout)}


def test_the_chart_needs_a_peer(tmp_path):
    result = draw_chart(tmp_path, {"device": "card", "name": "a", "step_us": 1})
    assert (result.returncode, result.stdout) == (2, "")
    assert "peer" in result.stderr


def test_two_ranks_are_timed_with_and_without_a_pipeline(script, tmp_path):
    workload = {"tables": [{"name": "t", "count": 3, "rows": 500, "dim": 8}], "bench": {"batch_size": 8}}
    (tmp_path / "tiny.json").write_text(json.dumps(workload))
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [
        sys.executable,
        ROOT / "bench/sharded.py",
        "--json",
        "--repeats=1",
        "--device=cpu",
        tmp_path / "tiny.json",
    ]
    environments = [os.environ | address | {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for environment in environments]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    report = json.loads(outputs[0].splitlines()[-1])
    assert report["world_size"] == 2
    for engine in "embank", *["torchrec"] * (importlib.util.find_spec("torchrec") is not None):
        assert min(report["workloads"][0][engine][mode] for mode in ("plain_us", "pipelined_us")) > 0


def test_lookups_are_timed_each_time_the_deltas_double(script, monkeypatch, capsys):
    monkeypatch.setattr(script("stopwatch"), "CPU_SECONDS", 0)
    monkeypatch.setattr(sys, "argv", ["serving_deltas", "--device=cpu", "--rows=500", "--dim=8", "--deltas=12"])
    script("serving_deltas").main()
    rows = [[float(cell) for cell in line.split()] for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == [1, 2, 4, 8, 12]
    assert all(min(row[1:4]) > 0 for row in rows)


def test_serving_is_compared_with_pytorch_at_each_batch_size(script, monkeypatch, capsys):
    peers = script("serving_peers")
    monkeypatch.setattr(script("stopwatch"), "CPU_SECONDS", 0)
    monkeypatch.setattr(peers, "CPU_IDS", 1)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    arguments = [str(ROOT / "config/bench/ragged.json"), "--device=cpu", "--max-rows=20", "--batch-sizes", "1", "3"]
    monkeypatch.setattr(sys, "argv", ["serving_peers", *arguments])
    peers.main()  # it asserts that the two outputs agree
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("ragged")]
    assert [row[1:3] for row in rows] == [["int8", "1"], ["int8", "3"], ["int4", "1"], ["int4", "3"]]
