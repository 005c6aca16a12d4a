"""Print the versions, the devices, the tile tables in use, and the rules that some usual calls meet."""

import argparse
from dataclasses import replace
from typing import cast

from ..core.params import FwdRefs
from ..ops.backends import load_backend
from ..ops.plan import needs_tuning
from ..runtime import tables
from ..runtime.device import Device, describe
from ..runtime.files import config_folder
from ..runtime.tables.config import BACKENDS
from .environment import devices_at_hand, versions
from .tune.cases import META, Case, build

_TRAINING = Case("forward", "bfloat16", 4, 32, 8, 4096, 4096, 128, 128, ("causal", "grouped"))
_USUAL_CALLS = {
    "causal forward": _TRAINING,
    "causal backward": replace(_TRAINING, direction="backward"),
    "masked forward": replace(_TRAINING, features=("grouped", "mask")),
    "decoding": replace(_TRAINING, queries=1, features=("grouped",)),
}
_UNTUNED = ", untuned"
_ADVICE = (
    "on untimed tiles, plain enable() takes only calls with a mask or bound for PyTorch's math path; "
    "`gemsattn tune` lifts that"
)


def _first_rule(case: Case, device: Device) -> str:
    """Names the backend and the rule that the call meets first.

    Nothing is compiled, so the rule's config may yet turn out not to fit.
    """
    params, config_key = cast(FwdRefs, build(case, META)), case.config_key(device)  # only shapes and dtypes are read
    is_forward = case.direction == "forward"
    for rule in tables.in_force(device).matching(config_key):
        if rule.config is None:
            if is_forward:
                return f"PyTorch ({rule.origin})"
        elif (backend := load_backend(rule.config.family, device)) and backend.accepts(
            params, config_key.spec, rule.config
        ):
            is_untuned = is_forward and needs_tuning(rule, params, device)
            return f"{rule.config.family} ({rule.origin})" + _UNTUNED * is_untuned
    return "no rule"


def device_lines(label: str, device: Device) -> list[str]:
    limits = f", {device.multiprocessors} multiprocessors, {device.shared_memory // 1024} KiB of shared memory"
    lines = [
        f"{label:10}{device.name}" + (f" ({device.arch}{limits})" if device.target else ""),
        f"{'kernels':10}{', '.join(backend for backend in BACKENDS if load_backend(backend, device))}",
    ]
    in_force, user_tables = tables.in_force(device).tables, tables.user_tables()
    for table in in_force:
        source = table.measured_on
        measured = "not measured" if not source else source if " simulated " in source else f"measured on {source}"
        lines.append(f"{'table':10}{tables.SHIPPED / table.name} ({measured})")  # a user's name is absolute
    lines += [
        f"{'unused':10}{table.name} (for another device)"
        for table in user_tables.users.values()
        if table not in in_force
    ]
    places = ", ".join(f"{place}.yaml" for place in tables.places(device, user_tables.vendor(device)))
    lines.append(f"{'looks for':10}{places}" + " (by GEMSATTN_VENDOR)" * bool(user_tables.setup.vendor))
    lines += [
        f"{'rule':10}{name}, bfloat16, dim 128: {_first_rule(case, device)}" for name, case in _USUAL_CALLS.items()
    ]
    if not tables.is_measured(device) or any(line.endswith(_UNTUNED) for line in lines):
        lines.append(f"{'untuned':10}{_ADVICE}")
    return lines


def run(_arguments: argparse.Namespace) -> int:
    for name, version in versions().items():
        print(f"{name:10}{version}")
    print(f"{'config':10}{config_folder()}", flush=True)
    tables.refresh()
    for where in devices_at_hand():
        if device := describe(where):
            print(*device_lines(str(where), device), sep="\n")
        elif where.type != "cpu":
            print(f"{where!s:10}Triton does not drive it: calls stay with PyTorch")
        else:
            print(f"{'device':10}no GPU: calls stay with PyTorch unless TRITON_INTERPRET=1 is set")
            print(f"{'table':10}none in use; the interpreter would use {tables.SHIPPED / 'default.yaml'}")
    return 0
