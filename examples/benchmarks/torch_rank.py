"""One rank of one PyTorch run on gloo: the same llama under DDP or FSDP2. PyTorch is optional."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from workloads import WORKLOADS, Meter, Workload


def rotate(x: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * 1e4 ** (-torch.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class Block(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        width, hidden, self.heads = work.width, work.hidden, work.heads
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        self.first, self.second = nn.RMSNorm(width), nn.RMSNorm(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = self.first(x)
        q, k, v = (
            f(h).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        h = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.second(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(work.vocab, work.width), nn.RMSNorm(work.width)
        self.blocks = nn.Sequential(*(Block(work) for _ in range(work.layers)))
        nn.init.normal_(self.embedding.weight, std=work.width**-0.5)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.norm(self.blocks(self.embedding(tokens))) @ self.embedding.weight.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["ddp", "fsdp2"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--ranks-here", type=int, default=1)
    args = parser.parse_args()
    work = WORKLOADS[args.workload]
    # Ranks that share a machine must share its cores, or their OpenMP threads fight.
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // args.ranks_here))
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model: nn.Module = Llama(work)
    parameters = sum(weight.numel() for weight in model.parameters())
    if args.method == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
    optimizer, meter = torch.optim.AdamW(model.parameters(), lr=1e-5), Meter(args.ranks_here)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(args.steps + 1):
        tokens = torch.randint(work.vocab, (1, work.tokens + 1))
        functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        meter.tick()
    if dist.get_rank() == 0:
        meter.report(peak_bytes=None, trace_seconds=None, parameters=parameters)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
