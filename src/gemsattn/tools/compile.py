"""Compile the kernels of a recorded workload into Triton's cache, with or without a GPU."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from .. import runtime
from ..core.params import FwdParams, NewTokens
from ..ops.dry_run import Compiled, compile_pass
from ..runtime import tables
from ..runtime.device import ARCHITECTURES, Device, describe, from_target, interpreting
from ..runtime.tables.key import ConfigKey
from ..runtime.tables.schema import Rule
from ..runtime.workers import Failure, heartbeat, in_workers, spare_cores
from .environment import UsageError, writing
from .tune import workload
from .tune.cases import META, Case, build

TIMEOUT = 300  # seconds for one pass under one rule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workload", type=Path, required=True, metavar="FILE", help="what `gemsattn run --record FILE` saved")
    add("--arch", type=architecture, choices=ARCHITECTURES, help="the GPU to compile for (the one in this machine)")
    add("--jobs", type=int, metavar="N", help="compiling processes (one for each spare core, up to 16)")


def architecture(spelling: str) -> str:
    return spelling.strip().lower().replace("_", "").replace("sm90a", "sm90")


def absent_gpu(arch: str) -> Device:
    if arch.startswith("sm"):
        target = runtime.triton_compat.gpu_target("cuda", int(arch[2:]), 32)
    else:
        target = runtime.triton_compat.gpu_target("hip", arch, 64 if arch.startswith("gfx9") else 32)
    return from_target(arch, target, *ARCHITECTURES[arch])


def _device(arch: str | None) -> Device:
    if interpreting():
        raise UsageError("compile needs TRITON_INTERPRET unset: the interpreter compiles nothing")
    if arch is not None:
        return absent_gpu(arch)
    if not torch.cuda.is_available() or (device := describe(torch.device("cuda", 0))) is None:
        raise UsageError("there is no GPU here, so name the one to compile for, as in --arch sm90")
    return replace(device, cuda_index=None)


def _rule_lists(config_key: ConfigKey, device: Device) -> list[list[Rule]]:
    """Returns the rules in force, and those of each table of the user's for some model of this vendor's GPUs."""
    user_tables = tables.user_tables()
    in_force = tables.in_force(device)
    others = [
        table for file, table in user_tables.users.items() if file.place.startswith(f"{user_tables.vendor(device)}/")
    ]
    for_models = [tables.Tables([table]) for table in others if table not in in_force.tables]
    return [each.for_spec(config_key.spec) for each in (in_force, *for_models)]


def _new_tokens(params: FwdParams) -> list[NewTokens | None]:
    """Returns each variant of appended tokens: a workload says neither whether RoPE applies nor the angles' dtype."""
    batch, _, _, dim = params.q.shape
    k, v = (params.q.new_empty(batch, params.k.shape[1], 1, each.shape[3]) for each in (params.k, params.v))
    angles = [params.q.new_empty(1, max(1, dim // 2), dtype=dtype) for dtype in {params.q.dtype, torch.float32}]
    return [NewTokens(k, v), *(NewTokens(k, v, each, each) for each in angles)]


@dataclass(frozen=True)
class Compiler:
    device: Device

    def compile(self, case: Case) -> set[str]:
        """Compiles every rule that a pass of this kind can meet at any size. Returns the hashes of the binaries."""
        params, hashes = build(case, META), set[str]()
        for rules in _rule_lists(case.config_key(self.device), self.device):
            for rule in rules:
                compiled = None
                for new in _new_tokens(params) if case.appends else [None]:
                    heartbeat()
                    compiled = compile_pass(
                        params, case.direction, case.is_deterministic, device=self.device, rule=rule, new=new
                    )
                    if isinstance(compiled, Compiled):
                        hashes.update(binary.hash for binary in compiled.binaries)
                if isinstance(compiled, Compiled) and rule.covers_all_sizes:
                    break
        return hashes


def _one_of_each_kind(cases: Sequence[Case]) -> list[Case]:
    """Returns one case for each kind of pass, whatever its sizes. The backwards take longest, and so come first."""
    kinds = {case.without_sizes(): case for case in cases}
    return sorted(kinds.values(), key=lambda case: case.direction != "backward")


def run(arguments: argparse.Namespace) -> int:
    if arguments.jobs is not None and arguments.jobs < 1:
        raise UsageError(f"--jobs must be 1 or more, got {arguments.jobs}")
    if not (cases := _one_of_each_kind(workload.load(arguments.workload))):
        raise UsageError(f"{arguments.workload} holds no call")
    device, cache = _device(arguments.arch), Path(runtime.triton_compat.knobs().cache.dir)
    tables.refresh()
    with writing(cache):
        cache.mkdir(parents=True, exist_ok=True)
    if not os.access(cache, os.W_OK):
        raise UsageError(f"cannot write {cache}: it is not writable")

    print(f"Compiling for {device.arch}. Kinds of pass: {len(cases)}.", flush=True)
    hashes, failures = set[str](), 0
    for case, result in in_workers(Compiler(device), "compile", cases, arguments.jobs or spare_cores(), TIMEOUT):
        if isinstance(result, Failure) or not result:
            why = f"{result.kind}: {result.detail}" if result else f"has no kernel that fits {device.arch}"
            print(f"The {case.direction} of {case.dtype} at head dim {case.head_dim} {why}".replace("_", " "))
            failures += 1
        else:
            hashes |= result
    print(f"Kernels in {cache}: {len(hashes)}.")
    return int(failures > 0)
