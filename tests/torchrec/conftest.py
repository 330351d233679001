import fbgemm_gpu
import pytest
import torch

# TorchRec's batches need FBGEMM's operators on their device.
has_gpu = torch.cuda.is_available() and fbgemm_gpu.__variant__ == "cuda"
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not has_gpu, reason="no GPU, or FBGEMM's build is for the CPU"))


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[CUDA])
def gpu(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
