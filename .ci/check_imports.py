"""Checks the import rules in docs/architecture.md. Prints each breach, and exits 1 if any."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

import npumat

VENDORS = ("rknpu", "levelzero", "ascend")
PACKAGES = ("npumat", *VENDORS, "emu")
ROOF = ("npumat._cli", "npumat.__main__", "npumat._pytest", "npumat.torch", "npumat.dask")
#: The packages of the virtual runtimes, and the vendor that each stands in for.
VIRTUAL = {"emu._rknn": "rknpu", "emu._ze": "levelzero", "emu._cann": "ascend"}
#: All that a vendor may take from npumat, besides the names that it exports.
SHARED = tuple(f"npumat.{name}" for name in ("backend", "_ffi", "_dtypes", "_arrays", "_kernels"))
DECLARATIONS = ("HEADER", "get_ffi")


def within(name: str, *packages: str) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def breach(module: str, imported: str) -> str | None:
    """Why `module` may not import the dotted name `imported`, if it may not."""
    source, target = module.partition(".")[0], imported.partition(".")[0]
    if within(imported, "tests", "examples", "benchmarks"):
        return "that is not shipped"
    if target not in PACKAGES or within(module, *ROOF):
        return None
    if within(imported, *ROOF):
        return "nothing imports the roof"
    if source in VENDORS and target == "npumat":
        exported = imported.removeprefix("npumat.") in ("npumat", "__version__", *npumat.__all__)
        return None if exported or within(imported, *SHARED) else "that is not in the contract"
    if target in (source, "npumat"):
        return None
    if source != "emu":
        return f"{source} may import no other package" + (" but npumat" * (source != "npumat"))
    if imported in (f"{target}._capi.{name}" for name in DECLARATIONS):
        return None
    if VIRTUAL.get(module) == target and within(imported, f"{target}._entry"):
        return None  # where the real backend is put over the virtual runtime
    return "a virtual runtime takes only the C declarations from a vendor package"


def imports(source: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{node.module}.{alias.name}") for alias in node.names)


def breaches(root: Path) -> Iterator[str]:
    for package in PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            relative = path.relative_to(root)
            module = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
            for line, imported in imports(path.read_text(encoding="utf-8")):
                if reason := breach(module, imported):
                    yield f"{relative}:{line}: imports {imported}: {reason}"


if __name__ == "__main__":
    found = list(breaches(Path(__file__).resolve().parents[1]))
    print("\n".join(found) or "The import rules hold.")
    sys.exit(bool(found))
