"""The parts of the build that pyproject.toml cannot state: C kernels, and include/ in the wheel."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup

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


setup(
    packages=[
        *find_packages(include=[f"{name}*" for name in PACKAGES]),
        "npumat._include",
    ],
    package_dir={"npumat._include": "include"},
    package_data={"": ["py.typed", "*.h", "*.c", "*.cl", "*.spv", "*.json"]},
    include_package_data=False,
    ext_modules=[extension(folder) for folder in sorted(FAMILIES) if folder.is_dir()],
)
