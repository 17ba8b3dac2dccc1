"""transcribe.py. data/speech.wav is eSpeak NG's voice, in 8 bits at 11,025 Hz."""

import sys

import numpy as np
import pytest

from tests.examples.test_models import NPU, example, with_model
from tests.support import DATA, required

soundfile = required("soundfile")


@pytest.fixture
def module():
    required("soxr")
    return example("transcribe")


def run(module, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["transcribe.py", *map(str, arguments)])
    module.run(module.main)


@pytest.mark.model
def test_whisper_on_an_rk3588(module, monkeypatch, capsys):
    required("transformers")
    _, folder = with_model(module)
    options = "--model", folder, "--device", NPU, "--language", "en", "--report"
    run(module, monkeypatch, DATA / "speech.wav", *options)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Good morning. How are you today?"
    assert lines[-1].endswith("100.00% on emu:rk3588 (emulated)")


@pytest.mark.parametrize(
    ("kind", "subtype", "rate"), [("WAVEX", "PCM_24", 48_000), ("WAV", "FLOAT", 44_100)]
)
def test_any_wav_becomes_one_channel_at_16_khz(module, tmp_path, kind, subtype, rate):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a", np.outer(tone(rate), [0.8, 0.2]), rate, subtype, format=kind)
    samples = module.read_audio(tmp_path / "a", 16_000)
    np.testing.assert_allclose(samples[200:-200], tone(16_000)[200:-200] / 2, atol=1e-4)


def test_sound_is_padded_to_30_s_and_never_cut(module):
    extractor = required("transformers").WhisperFeatureExtractor()
    for seconds, frames in ((1, 3000), (31, 3100)):
        features = module.features_of(extractor, np.zeros(seconds * 16_000, np.float32))
        assert features.input_features.shape == (1, 80, frames)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (None, "No such file"),
        (b"text", "cannot be read as sound"),
        ((DATA / "speech.wav").read_bytes()[:44], "has no samples"),
    ],
    ids=["absent", "text", "empty"],
)
def test_a_wrong_file_ends_it_in_one_line(module, monkeypatch, tmp_path, contents, words):
    if contents:
        (tmp_path / "a.wav").write_bytes(contents)
    with pytest.raises(SystemExit, match=f"^error: .*{words}") as raised:
        run(module, monkeypatch, tmp_path / "a.wav", "--device", "emu")
    assert "a.wav" in str(raised.value)
