"""Rebuilds the SPIR-V with Intel's offline compiler: python -m levelzero._kernels.build"""

from __future__ import annotations

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from levelzero._kernels import FOLDER, PROGRAMS, Program

MANIFEST = "manifest.json"


def arguments(program: Program) -> list[str]:
    """What ocloc is told. The device only decides which built-ins are declared."""
    source = "dpas.cl" if program.width else "tiled.cl"
    device = "bmg-g21" if program.width == 16 else "acm-g10"
    options = (
        f"-cl-std=CL3.0 -I . -DNAME={program.name} -DTYPE_{program.type} "
        f"-DLAYOUT_{program.layout} -DWIDTH={program.width}"
    )
    return ["-file", source, "-device", device, "-spv_only", "-options", options]


def fingerprints(folder: Path = FOLDER) -> dict[str, str]:
    """The arguments of each build, and the hash of each source and output as it is now."""
    files = sorted([*folder.glob("*.cl"), *folder.glob("*.spv")])
    return {
        **{program.name: " ".join(arguments(program)) for program in PROGRAMS},
        **{path.name: _digest(path) for path in files},
    }


def _digest(path: Path) -> str:
    content = path.read_bytes()
    if path.suffix == ".cl":  # a checkout may have changed the line endings
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()


def stale(folder: Path = FOLDER) -> list[str]:
    """The files and builds that have changed since the SPIR-V was made. It needs no compiler."""
    then = json.loads((folder / MANIFEST).read_text())["fingerprints"]
    now = fingerprints(folder)
    return sorted(name for name in {*then, *now} if then.get(name) != now.get(name))


def _run(ocloc: str, *options: str) -> str:
    done = subprocess.run([ocloc, *options], cwd=FOLDER, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"ocloc {' '.join(options)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def _compile(ocloc: str, program: Program) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        _run(ocloc, "compile", *arguments(program), "-out_dir", folder)
        (output,) = Path(folder).glob("*.spv")
        return output.read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ocloc", default="ocloc", help="the compiler (default: from PATH)")
    given = parser.parse_args().ocloc
    found = shutil.which(given)
    if found is None:
        sys.exit(f"{given} was not found; install intel-ocloc, or pass --ocloc PATH")
    ocloc = str(Path(found).absolute())
    built = {program.path: _compile(ocloc, program) for program in PROGRAMS}
    manifest: dict[str, object] = {"ocloc": _run(ocloc, "--version")}
    for path in set(FOLDER.glob("*.spv")) - set(built):
        path.unlink()
    for path, content in built.items():
        path.write_bytes(content)
    manifest["fingerprints"] = fingerprints()
    (FOLDER / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    print(f"built {len(built)} modules, {sum(map(len, built.values())) // 1024} KiB")


if __name__ == "__main__":
    main()
