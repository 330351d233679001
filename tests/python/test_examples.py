"""The manual's Python examples, and the DLRM example."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from ranks import run_on_two_ranks

ROOT = Path(__file__).parents[2]
MOVIELENS = ROOT.parent / "shared/data/movielens"


def examples(page):
    """The blocks marked `python`. One marked `py` is a sketch that needs other packages or several processes."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


PAGES = [page for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))] if examples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    (tmp_path / "config").symlink_to(ROOT / "config")
    monkeypatch.chdir(tmp_path)
    names = {}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), names)
    assert names


@pytest.fixture
def dlrm_auc(device, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dlrm.py", f"--device={device}", *arguments])
        runpy.run_path(str(ROOT / "examples/pytorch/dlrm.py"), run_name="__main__")
        return float(re.findall(r"AUC ([0-9.]+)", capsys.readouterr().out)[-1])

    return run


def test_dlrm_finds_a_planted_signal(dlrm_auc):
    assert dlrm_auc() > 0.85


@pytest.mark.skipif(not MOVIELENS.exists(), reason="no MovieLens data")
def test_dlrm_on_movielens(dlrm_auc):
    assert dlrm_auc(f"--train={MOVIELENS}/train.csv.gz", f"--test={MOVIELENS}/test.csv.gz") >= 0.787


def test_dlrm_dcn_runs(device, monkeypatch, capsys):
    small = ["--batch-size=4", "--max-rows=100", "--steps=1", "--no-compile"]
    monkeypatch.setattr(sys, "argv", ["dlrm_dcn.py", f"--device={device}", *small])
    runpy.run_path(str(ROOT / "examples/pytorch/dlrm_dcn.py"), run_name="__main__")
    first, last = map(float, re.findall(r"loss from (\S+) to (\S+)", capsys.readouterr().out)[0])
    assert 0 < last < float("inf")
    assert last != first


def test_dlrm_dcn_runs_sharded(gpu):
    """Each rank poses as a host of its own, which lets the two share one GPU."""
    small = ["--batch-size=256", "--max-rows=100000", "--steps=4", "--no-compile"]
    as_a_host = ["--no-python", "sh", "-c", 'NCCL_HOSTID=rank-$RANK exec "$@"', "sh"]
    printed = run_on_two_ranks(*as_a_host, sys.executable, ROOT / "examples/pytorch/dlrm_dcn.py", *small)
    first, last = map(float, re.findall(r"loss from (\S+) to (\S+)", printed)[0])
    assert 0 < last < first
