"""The cause and the fix for a missing device, over made-up /sys and /dev trees."""

import os
from types import SimpleNamespace

import pytest

import levelzero
import npumat as nm
from levelzero import _capi
from levelzero._probe import diagnosis

GPU = "sys/bus/pci/devices/0000:03:00.0"
NODE = "dev/dri/renderD128"
DRIVER = "usr/lib64/libze_intel_gpu.so.1"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine whose Intel GPU is in order."""

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    for name in (NODE, DRIVER, f"{GPU}/drm/card0", f"{GPU}/drm/renderD128"):
        write(name)
    write(f"{GPU}/class", "0x030000\n")
    write(f"{GPU}/vendor", "0x8086\n")
    (tmp_path / GPU / "driver").symlink_to("../../drivers/xe")
    monkeypatch.setattr(diagnosis, "_ROOT", tmp_path)
    for name in ("LD_LIBRARY_PATH", "KUBERNETES_SERVICE_HOST", *diagnosis._FILTERS):
        monkeypatch.delenv(name, raising=False)
    return SimpleNamespace(
        root=tmp_path, write=write, remove=lambda name: (tmp_path / name).unlink()
    )


def cause():
    _, found = diagnosis.explain("loader", "status").split("; ", 1)
    return found


def test_with_all_in_order_the_driver_is_suspected(machine):
    assert "older than the GPU" in cause()
    assert not diagnosis.has_no_device_file()


def test_no_driver(machine, monkeypatch):
    machine.remove(DRIVER)
    assert "install libze-intel-gpu1" in cause()
    machine.write("opt/libze_intel_gpu.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(machine.root / "opt"))
    assert "install libze-intel-gpu1" not in cause()


@pytest.mark.parametrize(("file", "text"), [("vendor", "0x10de"), ("class", "0x020000")])
def test_no_intel_gpu(machine, file, text):
    machine.write(f"{GPU}/{file}", text)
    assert cause() == "there is no Intel GPU on this machine's PCI bus"


def test_no_kernel_driver(machine):
    machine.remove(f"{GPU}/driver")
    assert "0000:03:00.0 has no kernel driver" in cause()
    (machine.root / GPU / "driver").symlink_to("../../drivers/vfio-pci")
    assert "is bound to vfio-pci" in cause()


def test_a_container_hides_the_device(machine):
    machine.write(".dockerenv")
    machine.remove(NODE)
    (machine.root / "dev/dri").rmdir()
    assert "container hides /dev/dri/renderD128" in cause()
    assert "--device /dev/dri" in cause()
    assert diagnosis.has_no_device_file()


@pytest.mark.parametrize("group", ["render", "video"])
def test_not_in_the_group(machine, monkeypatch, group):
    if os.getgid() == 0:
        os.chown(machine.root / NODE, -1, 109)
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr("grp.getgrgid", lambda _: SimpleNamespace(gr_name=group))
    assert f"sudo usermod -aG {group} $USER" in cause()
    machine.write("run/.containerenv")
    assert f"--group-add {(machine.root / NODE).stat().st_gid}" in cause()


def test_wsl(machine):
    machine.write(f"{GPU}/vendor", "0x1414")
    machine.write("proc/sys/kernel/osrelease", "6.6.87.2-microsoft-standard-WSL2")
    assert "/dev/dxg is missing" in cause()
    machine.write("dev/dxg")
    assert "older than the GPU" in cause()


def test_a_mask(machine, monkeypatch):
    monkeypatch.setenv("ZE_AFFINITY_MASK", "3")
    assert cause() == "ZE_AFFINITY_MASK=3 may hide it"


def test_no_loader(machine, monkeypatch):
    def absent(name):
        raise FileNotFoundError(name)

    monkeypatch.setattr("npumat._ffi.library.SharedObject", absent)
    monkeypatch.setattr(_capi, "_find_loader", _capi._find_loader.__wrapped__)
    monkeypatch.delenv("NPUMAT_ZE_LIBRARY", raising=False)
    machine.remove(f"{GPU}/driver")
    with pytest.raises(nm.UnavailableError, match=r"not found; install libze1.*no kernel driver"):
        levelzero.probe()
