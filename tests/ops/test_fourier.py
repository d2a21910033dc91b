"""What the operators' own cases leave out: each butterfly, long transforms, exact symmetries and open sizes."""

import numpy as np
import pytest

import opwright as ow


def signal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_close(pairs, exact):
    pairs = pairs.numpy()
    assert np.linalg.norm(pairs[..., 0] + 1j * pairs[..., 1] - exact) < 6e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("shape", [(3, 1), (2, 2), (17, 1001), (1, 30030), (2, 1009), (1, 10007), (1, 1 << 21)])
def test_any_length(shape):
    x = signal(*shape)
    assert_close(ow.rfft(ow.tensor(x, device="cpu")), np.fft.rfft(x.astype(float)))


@pytest.mark.usefixtures("one_driver")
def test_several_passes_along_an_outer_axis(device):
    x = signal(2250, 3, 2)
    assert_close(ow.ifft(ow.tensor(x, device=device), axis=0), np.fft.ifft(x.astype(float) @ [1, 1j], axis=0))


def test_the_ends_of_a_real_signals_spectrum_have_a_phase_of_zero_or_pi():
    imaginary = ow.rfft(ow.tensor(signal(50, 20), device="cpu")).numpy()[:, [0, -1], 1]
    assert not imaginary.view(np.uint32).any()


@pytest.mark.usefixtures("one_driver")
def test_one_plan_serves_signals_of_many_lengths(device):
    traced = []

    @ow.compile(dynamic=[("batch", "samples")])
    def spectra(x):
        traced.append(x)
        return ow.stft(x, 20, 5, center=False)

    for shape in [(2, 211), (3, 140), (5, 333)]:
        x = signal(*shape)
        frames = np.lib.stride_tricks.sliding_window_view(x.astype(float), 20, -1)[:, ::5]
        assert_close(spectra(ow.tensor(x, device=device)), np.fft.rfft(frames).swapaxes(1, 2))
    assert len(traced) == 1
