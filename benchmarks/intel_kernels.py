"""Counts the instructions around each DPAS of the shipped kernels, as Intel's compiler builds them.

It needs ocloc, and no GPU: python -m benchmarks.intel_kernels --device bmg-g21
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from levelzero._kernels import PROGRAMS

_STEP = 16  # elements of K in one DPAS of 16-bit floats
_GROUP_SIZES = (32, 128)


class Loop(NamedTuple):
    #: All that lie between its label and the jump back, on any path, waits included.
    instructions: int
    dpas: int


def dpas_loops(assembly: str) -> list[Loop]:
    """The loop with the fewest instructions for each DPAS, and then the loops around it."""
    lines: list[str] = []
    labels, ends = {}, {}
    for line in assembly.splitlines():
        code = line.partition("//")[0].strip()
        if code.endswith(":"):
            labels[code[:-1]] = len(lines)
        elif code:
            lines.append(code)
            for label in labels.keys() & re.findall(r"\bL\d+\b", code):
                ends[labels[label]] = len(lines)
    loops = {
        (start, end): Loop(end - start, sum("dpas.8x8" in x for x in lines[start:end]))
        for start, end in ends.items()
    }
    spans = [span for span, loop in loops.items() if loop.dpas]
    first, last = min(spans, key=lambda span: loops[span].instructions / loops[span].dpas)
    return sorted(loops[start, end] for start, end in spans if start <= first and last <= end)


def disassembly(ocloc: str, binary: bytes, device: str) -> dict[str, str]:
    """Each entry point's assembly. The names of ocloc's files depend on its release."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.bin").write_bytes(binary)
        _run(ocloc, folder, "disasm", "-file", "module.bin", "-device", device, "-dump", "dump")
        return {
            path.stem.removeprefix(".text.").removesuffix("_KernelHeap"): path.read_text()
            for path in Path(folder).glob("dump/*.asm")
        }


def compiled(ocloc: str, spirv: Path, device: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        _run(ocloc, folder, "compile", "-spirv_input", "-file", str(spirv), "-device", device)
        (binary,) = Path(folder).glob("*.bin")
        return binary.read_bytes()


def _run(ocloc: str, folder: str, *options: str) -> None:
    done = subprocess.run([ocloc, *options], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"ocloc {' '.join(options)} failed:\n{done.stdout}{done.stderr}")


def _row(entry: str, loops: list[Loop]) -> str:
    inner, *outer = loops
    figures = [inner.instructions / inner.dpas]
    for size in _GROUP_SIZES if outer else ():
        for_a_group = outer[0].instructions - inner.instructions
        figures.append(figures[0] + for_a_group / (inner.dpas * size / _STEP))
    cells = [f"{figure:.1f}" for figure in figures] + [""] * len(_GROUP_SIZES)
    return f"| {' | '.join([entry, *cells[: 1 + len(_GROUP_SIZES)]])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="bmg-g21", help="as ocloc names it (bmg-g21)")
    parser.add_argument("--width", type=int, choices=(8, 16), default=16, help="its DPAS width")
    parser.add_argument("--ocloc", default="ocloc", help="the compiler (default: from PATH)")
    options = parser.parse_args()
    found = shutil.which(options.ocloc)
    if found is None:
        parser.error(f"{options.ocloc} was not found; install intel-ocloc, or pass --ocloc PATH")
    ocloc = str(Path(found).absolute())
    print("| Kernel | Loop |", *(f"With groups of {size} |" for size in _GROUP_SIZES))
    print("|---" * (2 + len(_GROUP_SIZES)) + "|")
    for program in PROGRAMS:
        if program.width == options.width:
            code = disassembly(ocloc, compiled(ocloc, program.path, options.device), options.device)
            for entry in (f"{program.name}_rows", program.name):
                if not re.search(r"\bdpas\.", code[entry]):
                    parser.error(f"{options.device} has no DPAS of width {options.width}")
                print(_row(entry, dpas_loops(code[entry])))


if __name__ == "__main__":
    main()
