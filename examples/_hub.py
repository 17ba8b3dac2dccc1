"""What the two model examples share: finding a model, and saying where it runs."""

import json
from pathlib import Path

import npumat as nm

try:
    from huggingface_hub import snapshot_download
    from tokenizers import Tokenizer
    from tqdm import tqdm
except ImportError as error:
    raise SystemExit(f"{error.name} is missing; run: pip install 'npumat[examples]'") from None

#: What the examples report in one line: a missing file, a wrong argument, a device's refusal.
EXPECTED_ERRORS = (OSError, ValueError, nm.Error)


def find_model(name):
    """A folder as it is, or the snapshot of the Hugging Face model of that name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.is_absolute() or str(name).startswith("."):
        raise FileNotFoundError(f"there is no folder {name}")
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
    except Exception as error:  # its HTTP clients share no base class
        raise OSError(f"{name} is not a folder, and downloading it failed: {error}") from error


def read_json(path):
    return json.loads(path.read_bytes())


def read_tokenizer(folder):
    return Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))


def progress(items):
    return tqdm(items, desc="Preparing weights", unit="layer", leave=False)


def describe(device):
    """One line on the device, and on the host's kernels."""
    kernels = device.stats()["kernels"]
    host = "not in use (NumPy)" if kernels == "numpy" else f"in use ({kernels})"
    return f"Device: {device.name}{' (emulated)' if device.emulated else ''}. C kernels: {host}."
