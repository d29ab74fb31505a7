"""Writes test/fixtures/speech/compressed: short MP3, FLAC and Ogg files, and what ffmpeg decodes them to.

    python test/oracles/compressed_audio.py    # needs ffmpeg, with libmp3lame, libvorbis and libopus
"""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

OUT = Path(__file__).parent.parent / "fixtures/speech/compressed"
STRIDE = 211
# Two sweeps, so that the channels differ and a shift of one sample shows.
SWEEPS = "aevalsrc=0.5*sin(2*PI*(200+900*t)*t)|0.3*sin(2*PI*(1500-700*t)*t):s=44100:d=0.4"


def ffmpeg(*args):
    return subprocess.run(["ffmpeg", "-v", "error", "-y", *map(str, args)], check=True, stdout=subprocess.PIPE).stdout


cover = Path(tempfile.mkdtemp()) / "cover.png"
ffmpeg("-f", "lavfi", "-i", "testsrc=s=16x16", "-frames:v", 1, cover)
ART = f"-i {cover} -map 0 -map 1 -c:v copy -disposition:v attached_pic -metadata title=Sweeps"
# Each file's rate and number of channels, and the encoder's options.
FILES = {
    "variable.mp3": (44100, 2, f"{ART} -q:a 7 -write_id3v1 1"),
    "constant.mp3": (16000, 1, "-b:a 24k"),
    "untagged.mp3": (8000, 1, "-b:a 16k -write_xing 0 -id3v2_version 0"),
    "layer2.mp2": (32000, 2, "-b:a 64k"),
    "stereo.flac": (8000, 2, f"{ART} -sample_fmt s16 -frame_size 1000 -metadata_header_padding 0"),
    "piped.flac": (8000, 1, "-sample_fmt s32 -metadata_header_padding 0 -f flac"),
    "flac.oga": (8000, 1, "-sample_fmt s16 -c:a flac"),
    "vorbis.ogg": (22050, 2, "-c:a libvorbis -q:a 0 -page_duration 100000"),
    "stereo.opus": (48000, 2, "-b:a 48k -page_duration 100000"),
    "surround.opus": (48000, 6, "-b:a 96k"),
}

OUT.mkdir(exist_ok=True)
expected = {}
for name, (rate, channels, options) in FILES.items():
    path = OUT / name
    args = ["-f", "lavfi", "-i", SWEEPS, *options.split(), "-ar", rate, "-ac", channels]
    if name.startswith("piped"):
        path.write_bytes(ffmpeg(*args, "-"))
    else:
        ffmpeg(*args, path)
    decoder = {".opus": ["-request_sample_fmt", "flt", "-c:a", "libopus"], ".mp2": ["-c:a", "mp2float"]}.get(path.suffix, [])
    samples = np.frombuffer(ffmpeg(*decoder, "-i", path, "-f", "f32le", "-"), np.float32).reshape(-1, channels).mean(1)
    expected[name] = {"sampleRate": rate, "length": len(samples), "samples": [round(float(x), 8) for x in samples[::STRIDE]]}
(OUT / "expected.json").write_text(json.dumps({"stride": STRIDE, "files": expected}, separators=(",", ":")) + "\n")
