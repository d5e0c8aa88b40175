"""A model on our ops trains under DistributedDataParallel and FSDP, in two processes that share one cache."""

import importlib
import sys

import pytest
from runtime import programs

from tmajit import ops

torch = pytest.importorskip("torch")
RANKS, ROWS, WIDTH = 2, 4, 16


class Block(torch.nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.weight, self.multiply = torch.nn.Parameter(torch.randn(WIDTH, WIDTH) / 4), multiply

    def forward(self, x):
        return torch.tanh(self.multiply(x, self.weight))


def trained(multiply, wrap, rows):
    """What it gives for the whole batch after three steps on these rows of it."""
    torch.manual_seed(0)
    model, batch = wrap(torch.nn.Sequential(Block(multiply), Block(multiply))), torch.randn(RANKS * ROWS, WIDTH)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch[rows]).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model(batch)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (RANKS,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def run_rank(rank, rendezvous):
    torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    expected = trained(torch.matmul, lambda model: model, slice(None))
    for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
        torch.testing.assert_close(trained(ops.matmul, wrap, slice(rank * ROWS, (rank + 1) * ROWS)), expected)
        print(wrap.__name__, "matches", flush=True)
    torch.distributed.destroy_process_group()


def test_two_ranks_train_as_one_process_does(cold_cache, tmp_path):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    output = programs.output_of(programs.start_python(__file__, tmp_path / "rendezvous", **settings))
    assert output.count("matches") == 2 * RANKS
    assert {path.name.partition("-")[0] for path in cold_cache.iterdir()} == {"program"}


if __name__ == "__main__":
    # Forked, the ranks share the seconds that these take to import.
    importlib.import_module("torch.distributed.fsdp")
    importlib.import_module("torch._dynamo")
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), RANKS, daemon=True, start_method="fork")
