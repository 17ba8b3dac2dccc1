"""Speech to text with Whisper in PyTorch. `offload` moves its products to a device.

python examples/transcribe.py speech.wav                      # on the best device
python examples/transcribe.py speech.wav --device "rknpu|emu" --compute fast
python examples/transcribe.py speech.wav --device emu:rk3588 --report  # where each layer runs
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
from _hub import describe, extra, find_model, run

import npumat as nm

MODEL = "openai/whisper-tiny"
EXTRA = "speech"
#: The samples a second that every Whisper takes.
RATE = 16_000


def read_audio(path, rate):
    """Its samples in one channel, at that rate."""
    soundfile = extra("soundfile", EXTRA)
    with path.open("rb") as file:
        try:
            samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{path} cannot be read as sound: {error.error_string}") from None
    if not samples.size or not np.isfinite(samples).all():
        raise ValueError(f"{path} has no samples, or one that is not finite")
    return extra("soxr", EXTRA).resample(samples.mean(axis=1), own_rate, rate)


def features_of(extractor, samples):
    """Whisper hears 30 s at a time. Less is padded to that, and more is left whole."""
    long = len(samples) > extractor.n_samples
    padding = {"truncation": False, "padding": "longest"} if long else {}
    options = {"return_tensors": "pt", "return_attention_mask": True, **padding}
    return extractor(samples, sampling_rate=extractor.sampling_rate, **options)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("audio", type=Path, help="a WAV file, of any length, rate and channels")
    parser.add_argument("--model", default=MODEL, help="a Whisper's Hugging Face name or folder")
    parser.add_argument("--device", help='such as "rknpu|emu" or emu:rk3588; by default the best')
    parser.add_argument("--compute", choices=("float16", "fast"), default="float16")
    parser.add_argument("--language", help="such as en or german; by default it is detected")
    parser.add_argument("--report", action="store_true", help="print where each layer runs")
    return parser.parse_args()


def main():
    args = arguments()
    sys.stdout.reconfigure(errors="replace")
    device = nm.device(args.device)  # a wrong device or file fails before any download
    samples = read_audio(args.audio.expanduser(), RATE)
    torch, transformers = extra("torch", EXTRA), extra("transformers", EXTRA)
    from npumat.torch import offload, report

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = find_model(args.model)
    if (kind := transformers.AutoConfig.from_pretrained(folder).model_type) != "whisper":
        raise ValueError(f"{args.model} is a model of the type {kind}, not Whisper")
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype="float32")
    offload(model, device=args.device, compute=args.compute, layers="all", keep_weights=False)

    start, inputs = time.perf_counter(), features_of(processor.feature_extractor, samples)
    window = processor.feature_extractor.nb_max_frames
    long = inputs.input_features.shape[-1] > window  # timestamps then say where to go on
    tokens = model.generate(**inputs, language=args.language, return_timestamps=long)
    print(processor.decode(tokens[0], skip_special_tokens=True).strip())
    times = f"{len(samples) / RATE:.1f} s of sound took {time.perf_counter() - start:.1f} s."
    print(describe(device), times, file=sys.stderr)
    if args.report:
        first = torch.tensor([[model.config.decoder_start_token_id]])
        print(report(model, inputs.input_features[..., :window], decoder_input_ids=first))


if __name__ == "__main__":
    run(main)
