"""Multiply-adds a cycle of the Arm kernels, as llvm-mca models them: python -m benchmarks.mca

It compiles the kernels for aarch64, runs a product under qemu, and gives llvm-mca the instructions
that ran. So it needs no Arm machine, and knows of no cache miss. It needs Debian's
gcc-aarch64-linux-gnu and qemu-user-static, and a recent llvm-mca (conda-forge's llvm-tools).

The figures for many rows need whole tiles of 16 rows, and weights without zero points: `fast` int4
reaches 15.9 at M=8. With one row, widening four float16 values takes two cycles on a single pipe.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

HERE = Path(__file__).parent
KERNELS = HERE.parent / "npumat/_kernels/c"
SOURCES = [
    HERE / "mca_driver.c",
    *(KERNELS / f"linear/{x}.c" for x in ("dotprod", "neon", "transpose")),
]
#: Those of setup.py, and those that Python adds.
FLAGS = ("-O3", "-std=gnu11", "-ffp-contract=off", "-fno-schedule-insns", "-fwrapv", "-fPIC")
GCC, OBJDUMP, QEMU = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-objdump", "qemu-aarch64-static"
#: (M, K, N)
ONE_ROW, MANY_ROWS = (1, 4096, 32), (64, 1024, 32)
LOOP_ITERATIONS = 200


class Case(NamedTuple):
    title: str
    isa: str
    format: str
    mode: str
    #: The instructions that multiply, and how many products each makes.
    multiplies: str
    width: int
    #: For the inner loop, with one row and with many.
    targets: tuple[int, int] | None = None


CASES = (
    Case("`fast` int4", "dotprod", "affine_int4", "fast", "sdot", 16, (11, 22)),
    Case("`fast` MXFP4", "dotprod", "mxfp4", "fast", "sdot", 16),
    Case("`fast` int8", "dotprod", "affine_int8", "fast", "sdot", 16),
    Case("`fast` int4, no dot products", "neon", "affine_int4", "fast", "sm(ull|lal)2?", 8),
    Case("`fast` int8, no dot products", "neon", "affine_int8", "fast", "sm(ull|lal)2?", 8),
    Case("float16", "dotprod", "float16", "exact", "fmla", 4, (3, 7)),
    Case("exact int4", "dotprod", "affine_int4", "exact", "fmla", 4),
    Case("int8 x int8", "dotprod", "int8", "exact", "sdot", 16),
)


def output_of(*command: object, text: str = "", env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, input=text, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{words[0]} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def build(folder: Path) -> Path:
    includes = f"-I{KERNELS}", f"-I{sysconfig.get_paths()['include']}"

    def compiled(source: Path) -> Path:
        output_of(GCC, *FLAGS, *includes, "-c", source, "-o", folder / f"{source.stem}.o")
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        output_of(GCC, "-static", *pool.map(compiled, SOURCES), "-o", folder / "driver")
    return folder / "driver"


def disassemble(driver: Path) -> tuple[dict[int, str], int]:
    """Each instruction by its address, and the address at which a pass starts."""
    listing = output_of(OBJDUMP, "-d", "--no-show-raw-insn", driver)
    lines = re.findall(r"^ +([0-9a-f]+):\t(.*)$", listing, re.MULTILINE)
    start = re.findall(r"^([0-9a-f]+) <run_pass>:", listing, re.MULTILINE)[0]
    return {int(address, 16): for_mca(text) for address, text in lines}, int(start, 16)


def for_mca(instruction: str) -> str:
    """A trace has no labels. Calls become jumps, because llvm-mca charges 100 cycles for one."""
    instruction = re.sub(r"[0-9a-f]+ <.*", "start", instruction.split("//")[0]).strip()
    if instruction.startswith(("ldadd", "swp", "cas")):  # malloc's atomics, which it lacks
        return "nop"
    return "b start" if instruction.split()[0] in ("bl", "blr", "ret") else instruction


def trace(driver: Path, start: int, case: Case, shape: tuple[int, int, int]) -> list[int]:
    """The address of each instruction of the last pass, which multiplies."""
    log = driver.with_name("trace")
    env = os.environ | {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}  # old name and new
    options = "-cpu", "neoverse-n1", "-d", "exec,nochain", "-D", log
    output_of(QEMU, *options, driver, case.isa, case.format, case.mode, *shape, env=env)
    addresses = [int(x, 16) for x in re.findall(r"\[[0-9a-f]+/([0-9a-f]+)/", log.read_text())]
    return addresses[-1 - addresses[::-1].index(start) :]


def inner_loop(addresses: list[int], multiplies: set[int]) -> tuple[int, ...]:
    """The usual path from the busiest multiplication round to itself."""
    busiest = Counter(x for x in addresses if x in multiplies).most_common(1)[0][0]
    visits = [i for i, address in enumerate(addresses) if address == busiest]
    return Counter(tuple(addresses[i:j]) for i, j in pairwise(visits)).most_common(1)[0][0]


def cycles(command: list[str], instructions: list[str], iterations: int) -> float:
    views = "--all-views=false", "--summary-view"
    text = "\n".join(["start:", *instructions, ""])
    report = output_of(*command, f"--iterations={iterations}", *views, text=text)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / iterations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="?", default="", help="run the rows that contain this")
    parser.add_argument("--mca", default="llvm-mca", help="the program")
    parser.add_argument("--cpu", default="neoverse-n1", help="by default the nearest to an A76")
    parser.add_argument("--show", action="store_true", help="print each inner loop")
    args = parser.parse_args()
    if missing := [name for name in (GCC, OBJDUMP, QEMU, args.mca) if not shutil.which(name)]:
        parser.error(f"cannot find {', '.join(missing)}.\n{__doc__}")
    if not (cases := [case for case in CASES if args.only in case.title]):
        parser.error(f"no row contains {args.only!r}")
    command = [args.mca, "--mtriple=aarch64", f"--mcpu={args.cpu}", "--mattr=+dotprod"]
    print(
        f"Multiply-adds a cycle on {args.cpu}, modelled. The whole pass goes from packed A to C.\n"
    )
    print("| Kernel | M | Inner loop | Whole pass | Target |\n|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        driver = build(Path(folder))
        code, start = disassemble(driver)
        for case in cases:
            multiplies = {x for x, text in code.items() if re.match(rf"{case.multiplies}\s", text)}
            for index, (m, k, n) in enumerate((ONE_ROW, MANY_ROWS)):
                addresses = trace(driver, start, case, (m, k, n))
                loop = inner_loop(addresses, multiplies)
                products = case.width * sum(x in multiplies for x in loop)
                inner = products / cycles(command, [code[x] for x in loop], LOOP_ITERATIONS)
                whole = m * k * n / cycles(command, [code[x] for x in addresses], 1)
                target = case.targets[index] if case.targets else ""
                print(f"| {case.title} | {m} | {inner:.1f} | {whole:.1f} | {target} |", flush=True)
                if args.show:
                    print(*(code[x] for x in loop), sep="\n", file=sys.stderr)


if __name__ == "__main__":
    main()
