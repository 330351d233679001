"""process_group= under torchrun: Gloo on the CPU, and NCCL with every rank on one GPU."""

from pathlib import Path

from ranks import run_on_two_ranks


def test_two_ranks_equal_one_device(device, tmp_path):
    run_on_two_ranks(Path(__file__).with_name("sharded_job.py"), device, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("done-*")) == ["done-0", "done-1"]
