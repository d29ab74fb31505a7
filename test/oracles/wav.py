"""Writes test/fixtures/speech/sounds: one short sound as other programs store it, and what libsndfile reads in each.
It needs sox, ffmpeg and `pip install soundfile`.

    python test/oracles/wav.py
"""

import io
import json
import shutil
import subprocess
import wave
from pathlib import Path

import numpy as np
import soundfile
from safetensors.numpy import save_file

OUT = Path(__file__).parent.parent / "fixtures" / "speech" / "sounds"
FRAMES = 33
RAW = ["-f", "f64le", "-ar", "16000", "-ac", "2", "-i", "-"]
# A file of another kind is told by its start, so no more is kept.
HEAD = 128

random = np.random.default_rng(0)
expected, rates = {}, {}


def noise(channels):
    return np.vstack([np.full((1, channels), -1.0), random.uniform(-0.99, 0.99, (FRAMES - 1, channels))])


def keep(name, readable=None):
    samples, rates[name] = soundfile.read(io.BytesIO(readable) if readable else OUT / name, always_2d=True)
    expected[name] = samples.mean(axis=1).astype(np.float32)


def run(command, samples):
    return subprocess.run(command, input=samples.tobytes(), capture_output=True, check=True).stdout


def ffmpeg(samples, *options):
    return run(["ffmpeg", *RAW, *options], samples)


def write_with_libsndfile():
    for container, encoding, rate, channels in [
        ("WAV", "PCM_U8", 8000, 1),
        ("WAV", "PCM_24", 48000, 2),
        ("WAV", "PCM_32", 96000, 1),
        ("WAV", "FLOAT", 44100, 2),
        ("WAV", "DOUBLE", 192000, 1),
        ("WAVEX", "PCM_16", 48000, 6),
        ("WAVEX", "FLOAT", 22050, 3),
        ("RF64", "PCM_24", 32000, 1),
    ]:
        name = f"libsndfile-{container}-{encoding}.wav".lower()
        soundfile.write(OUT / name, noise(channels), rate, encoding, format=container)
        keep(name)


def write_with_python():
    for name, frames in [("python.wav", FRAMES), ("python-empty.wav", 0)]:
        with wave.open(str(OUT / name), "wb") as file:
            file.setparams((2, 2, 11025, 0, "NONE", ""))
            file.writeframes((noise(2)[:frames] * 32768).astype("<i2").tobytes())
        keep(name)


def write_with_sox():
    for law in ["a-law", "mu-law"]:
        codes = np.arange(256, dtype=np.uint8)
        run(["sox", "-t", "raw", "-r", "8000", "-e", law, "-b", "8", "-", OUT / f"sox-{law}.wav"], codes)
        keep(f"sox-{law}.wav")
    raw = ["sox", "-t", "f64", "-r", "16000", "-"]
    (OUT / "sox-piped.wav").write_bytes(run([*raw, "-D", "-b", "16", "-t", "wav", "-"], noise(1)))
    keep("sox-piped.wav")
    run([*raw, "-D", "-b", "16", "-B", OUT / "rifx.wav"], noise(1))


def write_with_ffmpeg():
    samples = noise(2)
    ffmpeg(samples, "-c:a", "pcm_s24le", "-metadata", "title=odd", "-write_bext", "1", OUT / "ffmpeg-broadcast.wav")
    keep("ffmpeg-broadcast.wav")
    ffmpeg(samples, OUT / "ffmpeg.wav")
    keep("ffmpeg.wav")
    for name, options in [("ffmpeg-piped.wav", []), ("ffmpeg-piped-rf64.wav", ["-rf64", "always"])]:
        (OUT / name).write_bytes(ffmpeg(samples, *options, "-f", "wav", "-"))
        keep(name, (OUT / "ffmpeg.wav").read_bytes())

    for name, options in [
        ("mp3.wav", ["-c:a", "libmp3lame"]),
        ("adpcm.wav", ["-c:a", "adpcm_ima_wav"]),
        *[(f"sound.{kind}", []) for kind in ["m4a", "aac", "aiff", "webm", "w64", "wma", "caf", "au"]],
    ]:
        ffmpeg(np.tile(samples, (100, 1)), *options, OUT / name)
        (OUT / name).write_bytes((OUT / name).read_bytes()[:HEAD])


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(parents=True)
    write_with_libsndfile()
    write_with_python()
    write_with_sox()
    write_with_ffmpeg()
    save_file(expected, OUT / "expected.safetensors")
    (OUT / "rates.json").write_text(json.dumps(rates) + "\n")
