"""`npumat emulate`, with real programs and a real librknnrt.so."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from emu._dropin import build
from npumat import UnavailableError
from rknpu._chips import TYPES
from tests.emu.rknn.api import virtual
from tests.support import ROOT, require, require_emulate, run_python

PROGRAMS = Path(__file__).parent / "programs"
SCRIPT = PROGRAMS / "script.py"
EMULATE = [sys.executable, "-m", "npumat", "emulate"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="librknnrt.so is for Linux")


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    require_emulate()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("a caché, too")))
        yield


def emulate(*arguments, **options):
    return run_python(*EMULATE[1:], *arguments, **{"check": False} | options)


@pytest.fixture(scope="module")
def program(cache, tmp_path_factory):
    path = tmp_path_factory.mktemp("program") / "threads"
    folder = emulate("rk3588", "--library-dir", check=True).stdout.strip()
    linking = ["-L", folder, "-Xlinker", "-rpath", "-Xlinker", folder, "-lrknnrt", "-pthread"]
    headers = emulate("rk3588", "--include-dir", check=True).stdout.strip()
    source = ["-I", headers, PROGRAMS / "threads.c"]
    subprocess.run([*build._compiler(), *source, *linking, "-o", path], check=True)
    return path


def outcome(done):
    return done.returncode, done.stdout, done.stderr


def test_a_c_program_multiplies_from_three_threads(program):
    assert outcome(emulate("rk3588", "--strict", "--", program)) == (0, "0 wrong\n", "")


def test_a_linked_program_runs_on_its_own(program):
    done = subprocess.run([program], capture_output=True, text=True, env={}, cwd=program.parent)
    assert outcome(done) == (0, "0 wrong\n", "")


def test_the_chosen_chip_wins_over_the_linked_one(program):
    done = emulate("rk3566", "--", program)
    assert done.returncode == 3
    assert "virtual rk3566: rknn_matmul_set_core_mask: this chip has one core" in done.stderr


def test_a_ctypes_script_multiplies_from_three_threads():
    done = emulate("rk3588", "--strict", "--", sys.executable, SCRIPT)
    assert outcome(done) == (0, "12 right\n", "")


def test_a_script_that_has_looked_into_a_capsule():
    """That gives the type a version tag, which cffi's start-up takes for its own lock."""
    code = (
        "import datetime, runpy; hasattr(datetime.datetime_CAPI, 'anything');"
        f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    )
    done = emulate("rk3588", "--strict", "--", sys.executable, "-c", code)
    assert outcome(done) == (0, "12 right\n", "")


def test_a_script_in_an_environment_without_npumat(tmp_path):
    venv.create(tmp_path, symlinks=True)
    done = emulate("rk3588", "--", tmp_path / "bin" / "python", "-I", SCRIPT)
    assert outcome(done) == (0, "12 right\n", "")


def test_the_rknpu_device_finds_the_library_and_every_report_says_emulated():
    done = emulate("rk3566", "--strict", "--", sys.executable, PROGRAMS / "labels.py")
    assert (done.returncode, done.stderr) == (0, "")
    text, selftest = done.stdout.split("required rknpu: met by rknpu (emulated)\n")
    assert text.startswith("product: 36.0 True\ntimed: False\ndevice   rknpu (emulated)\n")
    assert "EMULATED: these are this CPU's times" in text
    assert "rknpu: RK3566 (emulated)" in text
    assert json.loads(selftest)["devices"][0]["emulated"] is True


def test_the_label_follows_the_file(tmp_path):
    def emulated(path, **environment):
        """In a child: a loaded librknnrt.so would be the `rknpu` of every later test."""
        code = "import rknpu; print(rknpu.load().emulated)"
        return run_python("-c", code, NPUMAT_RKNN_LIBRARY=path, **environment).stdout

    copy = shutil.copy(build.library_folder(virtual("rk3588")) / "librknnrt.so", tmp_path / "x.so")
    assert emulated(copy) == "True\n"
    other = tmp_path / "librknnrt.so"
    source = b"int rknn_matmul_run(void) { return 0; }"
    subprocess.run([*build._compiler(), "-shared", "-xc", "-", "-o", other], input=source)
    assert emulated(other, NPUMAT_RKNN_CHIP="rk3588") == "False\n"


def test_c_and_cpp_find_the_headers_and_the_library_unaided(tmp_path):
    require(shutil.which("cc") and shutil.which("c++"), "there is no C++ compiler")
    (tmp_path / "names.c").write_text(
        '#include <stdio.h>\n#include "rknn_api.h"\n#include <rknn_matmul_api.h>\n'
        "int main(int count, char **words) { (void)words;"
        + "".join(f"puts(get_matmul_type_string({each.name}));" for each in TYPES.values())
        + "puts(get_type_string(RKNN_TENSOR_INT4)); return count > 1 && rknn_matmul_run(0); }\n"
    )
    line = "names.c -Wall -Wextra -pedantic -Werror -lrknnrt && ./a.out"
    done = emulate("rk3588", "--", "sh", "-c", f"cc {line} && c++ {line}", cwd=tmp_path)
    names = "".join(f"{each.name}\n" for each in TYPES.values())
    assert outcome(done) == (0, f"{names}INT4\n" * 2, "")


def test_the_vendors_headers_win_even_from_a_system_folder(tmp_path):
    names = ["rknn_api.h", "rknn_matmul_api.h", "ze_api.h", "acl.h"]
    for name in names:
        (tmp_path / name).write_text(f"theirs_{name}\n")
    (tmp_path / "all.c").write_text("".join(f"#include <{name}>\n" for name in names))
    command = [*build._compiler(), "-E", "-P", "-idirafter", tmp_path, tmp_path / "all.c"]
    assert emulate("rk3588", "--", *command).stdout.split() == [f"theirs_{x}" for x in names]


@pytest.mark.slow
def test_the_conformance_suite_passes_on_rknpu(request):
    """All of it runs on emu:rk3588 anyway, so by default a part will do to cross the C front."""
    part = "" if request.config.getoption("exhaustive") else "test_prepared.py"
    suite = [
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "rig",
        f"tests/conformance/{part}",
    ]
    done = emulate("rk3588", "--", sys.executable, *suite, "--device", "rknpu", cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout
    assert "virtual rk3588: report" not in done.stderr


def test_leaks_are_reported_and_fail_a_strict_run(program):
    for options, status in ([], 0), (["--strict"], 1):
        done = emulate("rk3588", *options, "--", "sh", "-c", '"$0" leak; true', program)
        assert (done.returncode, done.stdout) == (status, "0 wrong\n")
        assert "  leak: 3 x context\n  leak: 3 x rknn_tensor_mem\n" in done.stderr


def test_misuse_gives_what_a_board_would_and_a_report():
    done = emulate("--strict", "rk3588", "--", sys.executable, SCRIPT, "bind-first")
    assert (done.returncode, done.stdout) == (1, "0 right\n")
    assert "misuse: 12 x rknn_matmul_run: a normal-layout B was written after" in done.stderr


def test_faults_and_trace(program):
    done = emulate(
        "rk3588", "--faults", "fail=7,function=rknn_matmul_run", "--trace", "--", program
    )
    assert done.returncode == 3
    runs = [line[-2:] for line in done.stderr.splitlines() if "npumat: rknn_matmul_run(" in line]
    assert runs[:7] == [" 0"] * 6 + ["-1"]


def test_ctrl_c_still_ends_a_c_program(program):
    done = emulate("rk3588", "--faults", "interrupt=9", "--", program)
    assert outcome(done) == (-signal.SIGINT, "", "")


def test_an_old_version_lacks_symbols_and_models_are_out_of_scope():
    code = (
        "import ctypes; lib = ctypes.CDLL('librknnrt.so');"
        "print(hasattr(lib, 'rknn_mem_sync'), hasattr(lib, 'rknn_create_mem2'), lib.rknn_init())"
    )
    done = emulate("rk3588", "--", sys.executable, "-c", code, NPUMAT_FAULTS="version=1.6.0")
    assert done.stdout == "True False -1\n"
    assert "rknn_init is not emulated" in done.stderr


@pytest.mark.parametrize("options", [[], ["--strict"]], ids=["plain", "strict"])
def test_status_arguments_and_signals_pass_through(options):
    done = emulate("rk3588", *options, "--", "sh", "-c", 'echo "$@"; exit 7', "-", "--", "--trace")
    assert outcome(done) == (7, "-- --trace\n", "")
    command = [*EMULATE, "rk3588", *options, "--", "sh", "-c", "echo; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.stdout.read() == b""  # so the program has ended too
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["rk3588"], 2, "give either a command"),
        (["rk3588", "--include-dir", "--library-dir"], 2, "give either a command"),
        (["rk3588", "--faults", "oops", "--", "true"], 2, "unknown fault 'oops'"),
        (["rk3588", "--faults", "version=0.9", "--", "true"], 2, "from 1.5.2 on"),
        (["rk3588", "--", "./no-such-program"], 127, "cannot run ./no-such-program"),
    ],
)
def test_bad_arguments(arguments, status, words):
    done = emulate(*arguments)
    assert done.returncode == status
    assert words in done.stderr


def test_builds_may_race_and_are_then_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [*EMULATE, "rk3576", "--", sys.executable, SCRIPT]
    racing = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert [process.communicate()[0] for process in racing] == [b"12 right\n"] * 2
    (folder,) = (tmp_path / "npumat").iterdir()
    assert sorted(os.listdir(folder)) == ["librknnrt.so", "redirect.so"]
    assert emulate("rk3576", "--library-dir", CC="no-such-cc").stdout == f"{folder}\n"


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    def refused(words):
        with pytest.raises(UnavailableError, match=words):
            build.library_folder(virtual("rk3562"))

    with monkeypatch.context() as patch:
        patch.setenv("CC", shutil.which("false"))
        refused("cannot build librknnrt.so")
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    refused("set XDG_CACHE_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    refused(r"needs Python\.h")
    monkeypatch.setenv("CC", "no-such-cc")
    refused("needs a C compiler")
    monkeypatch.setitem(sysconfig.get_config_vars(), "LDVERSION", "0.0")
    refused(r"needs libpython0\.0\.so")
