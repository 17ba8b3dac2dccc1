import json
import os

import pytest

import emu
import npumat as nm
import rknpu
from rknpu import _discovery, _entry, _system
from tests.rknpu.board import Board
from tests.support import run_python


class System:
    """A root folder for `_system` to look at, in which a node with any text is denied."""

    def __init__(self, root):
        self.root = root

    def add(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def soc(self, name):
        self.add("proc/device-tree/compatible", f"maker,board\0rockchip,{name}\0")

    def card(self, number, driver, text=""):
        self.add(f"dev/dri/card{number}", text)
        device = self.root / f"sys/class/drm/card{number}/device"
        device.mkdir(parents=True)
        (device / "driver").symlink_to(f"../../bus/platform/drivers/{driver}")


@pytest.fixture(autouse=True)
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(_system, "ROOT", tmp_path)
    monkeypatch.setattr(_system, "_usable", lambda node: node.exists() and not node.read_text())
    monkeypatch.delenv("NPUMAT_RKNN_CHIP", raising=False)
    return System(tmp_path)


def chip_of(virtual, **options):
    with Board(f"emu:{virtual}") as board:
        return board.npu(**options).chip


def cause():
    runtime = emu.runtime("rk3588", emu.Faults(fail=1))
    with pytest.raises(nm.UnavailableError) as caught:
        rknpu.Npu(runtime.lib)
    assert runtime.report() == []
    return str(caught.value)


@pytest.mark.parametrize("chip", ["rk3588", "rk3576", "rk3562", "rk3566"])
def test_the_librarys_answers_suffice(chip):
    assert chip_of(chip) == chip


def test_a_runtime_without_domains_refuses_one():
    with Board("emu:rk3588", version="1.6.0") as board:
        with pytest.raises(nm.UnavailableError, match=r"iommu_domain needs runtime 2\.0"):
            board.npu(iommu_domain=1)
        assert board.npu().chip == "rk3588"


def test_names_settle_what_answers_cannot(system, monkeypatch):
    system.soc("rk3568j")
    assert chip_of("rk3568") == "rk3568"
    assert chip_of("rk3588") == "rk3588"
    monkeypatch.setenv("NPUMAT_RKNN_CHIP", " RK3566 ")
    assert chip_of("rk3568") == "rk3566"
    assert chip_of("rk3568", chip="rk3568") == "rk3568"


def test_a_named_rk3576_is_not_made_to_print_an_error(system):
    system.soc("rk3576")
    with Board("emu:rk3576") as board:
        assert board.npu().chip == "rk3576"
        assert not any(call.result for call in board.runtime.trace)


@pytest.mark.parametrize(
    ("virtual", "name"), [("rk3576", "rk3588"), ("rk3588", "rk3576"), ("rk3566", "rk3562")]
)
def test_a_wrong_name_is_refused(virtual, name):
    with pytest.raises(nm.UnavailableError, match=f"answers as an {virtual}.*not as the {name}"):
        chip_of(virtual, chip=name)


def test_an_unknown_name_is_refused(monkeypatch):
    monkeypatch.setenv("NPUMAT_RKNN_CHIP", "rk9999")
    with pytest.raises(ValueError, match="NPUMAT_RKNN_CHIP must be one of rk3588"):
        chip_of("rk3588")


def test_a_missing_library(tmp_path):
    code = "import sys, npumat\ntry: npumat.device('rknpu')\nexcept npumat.UnavailableError as e:"
    code += " print(e, 'pycparser' in sys.modules)"
    said = run_python("-c", code, NPUMAT_RKNN_LIBRARY=tmp_path / "absent.so").stdout
    assert "NPUMAT_RKNN_LIBRARY" in said
    assert said.endswith("False\n")


def test_a_missing_node(system):
    system.card(0, "rockchip-drm")
    system.add("dev/dri/renderD129")
    assert "no NPU device node" in cause()
    system.add("sys/module/rocket/refcnt")
    assert "mainline rocket driver" in cause()
    system.add("dev/rknpu")
    assert "dma_heap/system is missing" in cause()


def test_a_denied_node(system):
    system.card(0, "rockchip-drm", "denied")
    system.card(1, "RKNPU", "denied")
    assert "card1 is denied" in cause()
    assert "usermod -aG" in cause()


def test_an_old_driver(system):
    system.card(1, "RKNPU")
    assert "no rknpu driver of version 0.7.0 or later behind" in cause()
    system.add("sys/kernel/debug/rknpu/version", "RKNPU driver: v0.6.4\n")
    assert "the rknpu driver is 0.6.4" in cause()


def test_root_never_lets_the_library_delete_a_node(system, monkeypatch):
    runtime = emu.runtime("rk3588")
    monkeypatch.setattr(_discovery, "load", lambda: runtime.lib)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    system.card(0, "rockchip-drm", "denied")
    system.card(1, "RKNPU")
    rknpu.Npu().close()  # not a board, so the library is a stand-in
    runtime.calls.clear()
    system.soc("rk3588")
    with pytest.raises(nm.UnavailableError, match=r"card0 cannot be opened.*would delete it"):
        rknpu.Npu()
    assert not runtime.calls
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    rknpu.Npu().close()


def test_a_survey_is_json_and_leaves_nothing():
    with Board("emu:rk3576") as board:
        [facts] = json.loads(json.dumps(_entry.survey(board.runtime.lib)))
    assert (facts["device"], facts["name"], facts["cores"]) == ("rknpu", "RK3576", [0, 1])
    assert (facts["runtime_version"][:5], facts["driver_version"]) == ("2.3.2", "0.9.8")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"cores": [3]}, ValueError),
        ({"cores": []}, ValueError),
        ({"cores": [0, 0]}, ValueError),
        ({"cores": 2}, TypeError),
        ({"cores": [True]}, TypeError),
        ({"iommu_domain": 16}, ValueError),
        ({"memory_limit": 0}, ValueError),
        ({"memory_limit": "1G"}, TypeError),
        ({"core": 1}, TypeError),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options, error):
    with Board("emu:rk3588") as board, pytest.raises(error, match=next(iter(options))):
        board.device(**options)
