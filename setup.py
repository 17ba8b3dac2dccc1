"""The parts of the build that pyproject.toml cannot state: C kernels, and include/ in the wheel."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("npumat/_kernels/c")
FAMILIES = [*KERNELS.iterdir(), *Path("rknpu/_host/c").iterdir()]
PACKAGES = ("npumat", "rknpu", "levelzero", "ascend", "emu")
#: GCC's first scheduling pass on Arm starts work so early that the kernels run out of registers.
GNU_FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-schedule-insns"]
FLAGS = [] if sys.platform == "win32" else GNU_FLAGS


def extension(folder: Path) -> Extension:
    """One module for each folder of C files. Where it cannot be built, NumPy does its work."""
    return Extension(
        ".".join([*folder.parts[:-2], f"_c_{folder.name}"]),
        sources=sorted(path.as_posix() for path in folder.glob("*.c")),
        depends=sorted(path.as_posix() for path in [*KERNELS.glob("*.h"), *folder.glob("*.h")]),
        include_dirs=[str(KERNELS)],
        extra_compile_args=FLAGS,
        optional=True,
    )


class ParallelBuild(build_ext):
    """Compiles all files side by side. setuptools does that only with whole modules."""

    def build_extensions(self) -> None:
        compile_files = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: Any) -> list[str]:
            # From the end, which starts portable.c, by far the slowest, early.
            jobs = [pool.submit(compile_files, [name], **options) for name in reversed(sources)]
            return [job.result()[0] for job in reversed(jobs)]

        if sys.platform != "win32":  # MSVC's compiler object sets itself up at its first use
            self.compiler.compile, self.parallel = compile_in_parallel, len(self.extensions)
        # Up to four, which a board with 2 GB of memory can hold.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            super().build_extensions()


setup(
    cmdclass={"build_ext": ParallelBuild},
    packages=[
        *find_packages(include=[f"{name}*" for name in PACKAGES]),
        "npumat._include",
        "npumat._include.rknn",
    ],
    package_dir={"npumat._include": "include"},
    package_data={"": ["py.typed", "*.h", "*.c", "*.cl", "*.spv", "*.json"]},
    include_package_data=False,
    ext_modules=[extension(folder) for folder in sorted(FAMILIES) if folder.is_dir()],
)
