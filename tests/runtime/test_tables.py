from triton.backends.compiler import GPUTarget

from gemsattn.runtime import tables
from gemsattn.runtime.device import from_target


def test_look_up_order(tmp_path, monkeypatch):
    names = ["nvidia/h100-80gb-hbm3.yaml", "nvidia/sm90.yaml", "nvidia/default.yaml", "default.yaml"]
    (tmp_path / "nvidia").mkdir()
    for name in [*names, "nvidia/sm80.yaml"]:
        (tmp_path / name).write_text("{format: 1, measured_on: null, rules: []}")
    monkeypatch.setattr(tables, "SHIPPED", tmp_path)
    device = from_target("NVIDIA H100 80GB HBM3", GPUTarget("cuda", 90, 32), 132, 232448)
    assert [table.name for table in tables.shipped(device).tables] == names


def test_an_unknown_gpu_gets_the_default_table():
    device = from_target("AMD Instinct MI300X", GPUTarget("hip", "gfx942", 64), 304, 65536)
    assert (device.vendor, device.arch, device.model) == ("amd", "gfx942", "instinct-mi300x")
    assert [table.name for table in tables.shipped(device).tables] == ["default.yaml"]
