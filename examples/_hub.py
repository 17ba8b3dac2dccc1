"""What the model examples share: finding and reading a model, and reporting errors."""

import json
import re
from importlib import import_module
from pathlib import Path

import numpy as np

import npumat as nm


def extra(name, group="examples"):
    """A package of that extra. Each is imported only when needed, for a quick start."""
    try:
        return import_module(name)
    except ImportError as error:
        raise SystemExit(f"{error.name} is missing; run: pip install '.[{group}]'") from None


def run(main):
    """Calls `main`. A missing file, a wrong argument or a device's refusal ends it in one line."""
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except KeyError as error:
        raise SystemExit(f"error: the model's config or weights have no {error}") from None
    except (OSError, ValueError, nm.Error) as error:
        raise SystemExit(f"error: {error}") from None


def find_model(name):
    """A folder as it is, or the snapshot of the Hugging Face model of that name."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or folder.is_absolute() or str(name).startswith("."):
        raise FileNotFoundError(f"{name} is not a folder; --model takes the one with config.json")
    hub = extra("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
    except Exception as error:  # its HTTP clients share no base class
        raise OSError(f"{name} is not a folder, and downloading it failed: {error}") from error


def read(path, parse=str):
    """A UTF-8 file, parsed. Errors name it."""
    data = path.read_bytes()
    try:
        return parse(data.decode("utf-8-sig").replace("\r\n", "\n"))
    except Exception as error:  # tokenizers raises the base class
        raise ValueError(f"{path} cannot be read: {error}") from None


def read_json(path):
    return read(path, lambda text: dict(json.loads(text)))


def read_tokenizer(folder, longest=None):
    """It pads nothing, and cuts a text only at `longest` tokens."""
    cut = {"max_length": longest, "strategy": "LongestFirst", "direction": "Right", "stride": 0}

    def parse(text):
        # tokenizers 0.x and 1.x share the file format, but not the methods that change it.
        if longest or re.search(r'"(padding|truncation)"\s*:\s*\{', text):
            text = json.dumps(json.loads(text) | {"padding": None, "truncation": longest and cut})
        return tokenizer_from_json(text)

    return read(folder / "tokenizer.json", parse)


def tokenizer_from_json(text):
    tokenizer = extra("tokenizers").Tokenizer.from_str(text)
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def floats(tensor):
    """A copy of a checkpoint's tensor, quantised or not, as float32."""
    if isinstance(tensor, np.ndarray):
        return tensor.astype(np.float32)
    return tensor.dequantize()


def progress(items):
    return extra("tqdm").tqdm(items, desc="Preparing weights", unit="layer", leave=False)


def describe(device):
    """One line on the device, and on the host's kernels."""
    kernels = device.stats()["kernels"]
    host = "not in use (NumPy)" if kernels == "numpy" else f"in use ({kernels})"
    return f"Device: {device.name}{' (emulated)' if device.emulated else ''}. C kernels: {host}."
