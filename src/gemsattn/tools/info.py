"""Print the versions, the devices and the tile tables in use."""

import argparse

import torch

from ..ops.families import load_family
from ..runtime import tables
from ..runtime.device import Device, describe
from ..runtime.rules import FAMILIES
from .environment import versions


def device_lines(label: str, device: Device) -> list[str]:
    limits = f", {device.multiprocessors} multiprocessors, {device.shared_memory // 1024} KiB of shared memory"
    lines = [
        f"{label:10}{device.name}" + (f" ({device.arch}{limits})" if device.target else ""),
        f"{'kernels':10}{', '.join(family for family in FAMILIES if load_family(family, device))}",
    ]
    for table in tables.in_force(device).tables:
        measured = f"measured on {table.measured_on}" if table.measured_on else "not measured"
        lines.append(f"{'table':10}{tables.SHIPPED / table.name} ({measured})")
    return lines


def run(_arguments: argparse.Namespace) -> int:
    for name, version in versions().items():
        print(f"{name:10}{version}")
    for where in [torch.device("cuda", i) for i in range(torch.cuda.device_count())] or [torch.device("cpu")]:
        if device := describe(where):
            print(*device_lines(str(where), device), sep="\n")
        else:
            print(f"{'device':10}no GPU: calls stay with PyTorch unless TRITON_INTERPRET=1 is set")
            print(f"{'table':10}none in use; the interpreter would use {tables.SHIPPED / 'default.yaml'}")
    return 0
