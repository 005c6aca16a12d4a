"""FSDP2 on gemsattn's kernels: `torchrun --standalone --nproc-per-node 2 examples/sharded_training.py`.

Without a GPU it runs in Triton's interpreter, over gloo.
"""

import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gemsattn

WIDTH, HEADS, LAYERS, STEPS = 64, 2, 2, 3


def main() -> None:
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    gemsattn.enable(strict=True)  # in every process
    mesh = init_device_mesh("cuda" if on_gpu else "cpu", (int(os.environ["WORLD_SIZE"]),))

    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, HEADS, dropout=0, batch_first=True) for _ in range(LAYERS)]
    model = nn.Sequential(*layers)
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    torch.manual_seed(mesh.get_rank())
    inputs, targets = torch.randn(2, 1, 16, WIDTH, device=mesh.device_type)
    for _ in range(STEPS):
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"rank {mesh.get_rank()}: loss {loss.item():.3f}, {gemsattn.stats().handled} calls on gemsattn")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
