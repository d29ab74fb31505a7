"""What PyTorch computes for the spectral family. See op_fixture.py."""

import torch
from torch import float16 as f16, float64 as f64, view_as_real

from op_fixture import gradient_of, integers, op, positive, save
from op_fixture import normal as r


def rfft(**options):
    return lambda x: view_as_real(torch.fft.rfft(x if x.dtype == f64 else x.float(), **options))


def irfft(**options):
    return lambda x: torch.fft.irfft(torch.view_as_complex(x), **options)


def stft(n_fft, **options):
    return lambda x, window=None: view_as_real(torch.stft(x, n_fft, window=window, return_complex=True, **options))


op("rfft", rfft(), [r(1)], [r(2)], [r(3, 9)], [r(9, 16)], [r(67)], [r(2, 10, dtype=f64)], [r(6, dtype=f16)], [integers(-9, 9, 6)])
op("rfft of 6, ortho", rfft(n=6, norm="ortho"), [r(2, 4)], [r(2, 3)], [r(2, 9)], [r(2, 0)])
op("rfft of axis 0, forward", rfft(dim=0, norm="forward"), [r(6, 2, 5)])
op("irfft", irfft(), [r(2, 2)], [r(9, 9, 2)], [r(68, 2)], [r(2, 6, 2, dtype=f64)])
op("irfft to 9, ortho", irfft(n=9, norm="ortho"), [r(3, 5, 2)], [r(3, 3, 2)], [r(3, 7, 2)])
op("irfft of axis -2, forward", irfft(dim=-2, norm="forward"), [r(2, 4, 5, 2)])
op("grad of rfft", gradient_of(lambda x: rfft()(x).sin()), [r(2, 6)])
op("stft", stft(8), [r(21)], [r(2, 12), positive(8)], [r(9, dtype=f64)])
op("stft with a short window", stft(8, hop_length=3, win_length=5, pad_mode="constant", normalized=True), [r(2, 14), positive(5)], [r(14)])
op("stft two-sided", stft(5, hop_length=6, center=False, onesided=False), [r(2, 19)], [r(5)])
op("stft two-sided, even", stft(6, hop_length=4, center=False, onesided=False), [r(17)])

save()
