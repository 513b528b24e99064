import psutil

from workbench.common.workers.worker import Worker


def test_the_fork_server_does_not_let_pytorch_start_the_cuda_driver():
    with Worker(psutil.Process, with_torch=True) as worker:
        server = psutil.Process(worker.call(psutil.Process.ppid, timeout=60))
        assert server.environ()["PYTORCH_NVML_BASED_CUDA_CHECK"] == "1"
