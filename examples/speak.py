"""Speak a sentence to a WAV file with a Piper voice, which is an ONNX model.

    python examples/speak.py "Any model runs on any device." --output speech.wav

It needs the extra [onnx], and the program espeak-ng, which turns text into phonemes.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import unicodedata
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import opwright as ow

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def phonemes(text, language):
    """The text in IPA. espeak-ng drops the punctuation that tells the voice to pause, so each clause goes alone."""
    clauses = []
    for words, mark in re.findall(r"(.+?)([,.;:!?](?=\s|$)|$)", text, re.DOTALL):
        command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
        spoken = subprocess.run(command, input=words, capture_output=True, encoding="utf-8", check=True).stdout
        clauses.append(" ".join(spoken.split()) + mark)
    return unicodedata.normalize("NFD", " ".join(clauses))


def phoneme_ids(symbols, table):
    """Piper's voices take a start mark, a pad after every symbol, and an end mark."""
    padded = [each for symbol in f"^{symbols}" if symbol in table for each in (symbol, "_")]
    return [number for symbol in (*padded, "$") for number in table[symbol]]


def speak(session, config, text):
    """The samples, from -1 to 1."""
    ids = phoneme_ids(phonemes(text, config["espeak"]["voice"]), config["phoneme_id_map"])
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    feed = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array(scales, np.float32)}
    if config["num_speakers"] > 1:
        feed["sid"] = np.array([0])
    return session.run(None, feed)[0].reshape(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", default="The quick brown fox jumps over the lazy dog.")
    parser.add_argument("--voice", default=VOICE, help="a .onnx file, or its path in rhasspy/piper-voices on the hub")
    parser.add_argument("--device", help="default: the fastest")
    parser.add_argument("--output", default="speech.wav")
    args = parser.parse_args()
    if not shutil.which("espeak-ng"):
        sys.exit("this needs espeak-ng; on Debian or Ubuntu, run: sudo apt-get install espeak-ng")

    model, settings = (
        name if Path(args.voice).exists() else hf_hub_download("rhasspy/piper-voices", name)
        for name in (args.voice, f"{args.voice}.json")
    )
    config = json.loads(Path(settings).read_text(encoding="utf-8"))
    samples = speak(ow.onnx.InferenceSession(model, device=args.device), config, args.text)

    rate = config["audio"]["sample_rate"]
    with wave.open(args.output, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"{args.output}: {len(samples) / rate:.1f} s of speech")


if __name__ == "__main__":
    main()
