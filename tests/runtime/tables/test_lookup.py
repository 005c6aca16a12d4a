import os
from pathlib import Path

import pytest
from triton.backends.compiler import GPUTarget

import gemsattn
from gemsattn.runtime import files, tables
from gemsattn.runtime.device import describe, from_target
from tests.helpers import DEVICE, assert_counts, assert_right, make_qkv, run_python, sdpa

EMPTY = "{format: 1, measured_on: null, rules: []}"


def h100():
    return from_target("NVIDIA H100 80GB HBM3", GPUTarget("cuda", 90, 32), 132, 232448)


def write(path, text=EMPTY):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def table_with(use):
    return f"format: 1\nmeasured_on: null\nrules:\n  - use: {use}\n"


def table_with_block_n(block_n):
    return table_with(f"{{family: portable, block_m: 16, block_n: {block_n}, stages: 1}}")


def names_in_force(device):
    tables.refresh()
    return [table.name for table in tables.in_force(device).tables]


def test_look_up_order(tmp_path, config, monkeypatch):
    shipped = ["nvidia/h100-80gb-hbm3.yaml", "nvidia/sm90.yaml", "nvidia/default.yaml", "default.yaml"]
    users = ["nvidia/h100-80gb-hbm3.yaml", "NVIDIA/SM90.yml", "nvidia/default.yaml", "a.yaml", "z.yaml", "default.yaml"]
    for name in [*shipped, "nvidia/sm80.yaml"]:
        write(tmp_path / "shipped" / name)
    for name in [*users, "nvidia/sm80.yaml", "amd/default.yaml"]:
        write(config / name)
    for name in (".hidden.yaml", "notes.txt", "default.yaml.bak", "old/tables/default.yaml"):
        write(config / name, "no table")
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    assert names_in_force(h100()) == [*(str(config / name) for name in users), *shipped]


def test_an_unknown_gpu_gets_the_default_table():
    device = from_target("AMD Radeon VII", GPUTarget("hip", "gfx906", 64), 60, 65536)
    assert (device.vendor, device.arch, device.model) == ("amd", "gfx906", "radeon-vii")
    assert names_in_force(device) == ["default.yaml"]


def test_a_made_up_vendor_needs_one_file(config, monkeypatch):
    path, qkv = write(config / "acme/default.yaml", table_with_block_n(64)), make_qkv()
    with gemsattn.enable():
        assert "acme" not in gemsattn.explain(*qkv).forward.rule
    monkeypatch.setenv("GEMSATTN_VENDOR", "Acme")
    with gemsattn.enable():
        explained = gemsattn.explain(*qkv)
        assert_right(sdpa(*qkv), qkv)
    assert_counts("portable", forward=1, backward=1, handled=1)
    for choice in (explained.forward, explained.backward):
        assert (choice.rule, choice.tiles.block_m, choice.tiles.block_n) == (f"{path} rule 1", 16, 64)


def test_the_vendor_chooses_tables_but_does_not_change_the_device(monkeypatch):
    monkeypatch.setenv("GEMSATTN_VENDOR", "generic")
    device = h100()
    assert (names_in_force(device), device.vendor, device.capability) == (["default.yaml"], "nvidia", 90)


def test_a_vendor_is_no_path(monkeypatch):
    monkeypatch.setenv("GEMSATTN_VENDOR", "../nvidia")
    with pytest.raises(ValueError, match=r"GEMSATTN_VENDOR is '\.\./nvidia'"):
        gemsattn.enable()


def test_enable_sees_an_edit_even_where_a_call_is_prepared(config):
    path, qkv = write(config / "mine.yaml", table_with_block_n(32)), make_qkv(grad=False)
    with gemsattn.enable():
        for _ in range(3):
            sdpa(*qkv)
    assert_counts("portable", forward=3, handled=3)
    path.write_text(table_with("pytorch"))
    with gemsattn.enable():
        sdpa(*qkv)
        assert gemsattn.explain(*qkv).reasons == (f"{path} rule 1 hands this call back to PyTorch, which is faster",)
    assert_counts("portable", reasons={"faster in PyTorch": 1})


def test_unchanged_tables_keep_their_plans(config):
    write(config / "mine.yaml")
    gemsattn.enable()
    before = tables.in_force(describe(DEVICE))
    gemsattn.enable()
    assert tables.in_force(describe(DEVICE)) is before


@pytest.mark.parametrize("name", ["default.yaml", "amd/gfx942.yaml"])
def test_a_broken_table_makes_enable_raise_until_it_is_mended(config, name):
    path = write(config / name, table_with_block_n(48))
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"{path}, line 4: .*block_n.*power of two"):
            gemsattn.enable()
        assert not gemsattn.is_enabled()
    path.write_text(table_with_block_n(128))
    gemsattn.enable()
    assert gemsattn.is_enabled()


def test_a_direct_call_does_not_skip_a_broken_table(config, monkeypatch):
    write(config / "default.yaml", table_with_block_n(48))
    monkeypatch.setattr(tables, "_user_tables", None)
    with pytest.raises(ValueError, match="block_n"):
        gemsattn.scaled_dot_product_attention(*make_qkv())


def test_import_reads_no_table(config):
    write(config / "default.yaml", "no table")
    assert run_python("-c", "import gemsattn; print(gemsattn.is_enabled())") == "False\n"


def test_a_link_to_nothing_is_named(config):
    config.mkdir()
    (config / "mine.yaml").symlink_to("gone.yaml")
    with pytest.raises(ValueError, match=r"mine\.yaml: No such file"):
        gemsattn.enable()


def test_the_folder_must_be_one(config):
    write(config)
    with pytest.raises(ValueError, match="config: Not a directory"):
        gemsattn.enable()


@pytest.mark.parametrize(
    ("environment", "folder"),
    [
        ({}, "/home/me/.config/gemsattn"),
        ({"XDG_CONFIG_HOME": "/etc/me", "GEMSATTN_CONFIG_DIR": ""}, "/etc/me/gemsattn"),
        ({"XDG_CONFIG_HOME": "/etc/me", "GEMSATTN_CONFIG_DIR": "~/tables"}, "/home/me/tables"),
    ],
)
def test_the_users_folder(monkeypatch, environment, folder):
    monkeypatch.setattr(os, "environ", {"HOME": "/home/me", **environment})
    assert files.config_folder() == Path(folder)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(_descriptor):
        raise OSError("no space left")

    path = write(tmp_path / "table.yaml")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        files.write_whole(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], EMPTY)
