import pytest
import torch
from compiler.guarded import Guarded
from executorch.exir import EdgeCompileConfig, to_edge
from oracle import TARGET_NAMES, Function, assert_matches, check, exported
from torch import fft, nn
from torch.export import Dim

import rushlight
from rushlight.compiler.processors import host_target

both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def every_kind(x, z):
    length = x.shape[-1]
    return fft.rfft(x), fft.fft(z), fft.irfft(z, length)


def signals(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype.to_complex())


@pytest.mark.parametrize(
    ("dtype", "lengths"),
    [
        (torch.float32, (1, 2, 3, 16, 43)),
        (torch.float32, (47, 400, 2310)),
        (torch.float64, (5, 94, 225)),
    ],
)
def test_lengths(dtype, lengths):
    given = [signals(3, length, dtype=dtype) for length in lengths]
    tolerance = 3e-14 if dtype == torch.float64 else 2e-6
    check(lambda *given: [every_kind(*each) for each in given], *given, tolerance=tolerance)


def test_a_large_prime_takes_few_operations():
    length = 10007
    model = check(fft.fft, signals(length)[1], tolerance=2e-6)
    assert model.methods["forward"].multiply_adds < length**2 / 4


def test_normalisations():
    def transforms(x, z):
        functions = (fft.rfft, x), (fft.ihfft, x), (fft.ifft, z), (fft.fft, x), (fft.hfft, z)
        return [f(y, norm=norm) for f, y in functions for norm in ("forward", "ortho", "backward")]

    check(transforms, *signals(2, 12), targets=TARGET_NAMES)


@both_types
def test_several_dimensions(dtype):
    def transforms(x, z):
        return (
            [fft.rfft2(x), fft.rfftn(x, dim=(2, 0), norm="ortho"), fft.fftn(x), fft.ifftn(z)],
            [fft.irfftn(z), fft.irfft2(z, s=(4, 7), dim=(2, 1)), fft.fft(z, 9, 0), fft.hfft2(z)],
            [fft.fftshift(fft.fft(z, dim=1)), fft.fftfreq(5, 0.3), fft.fftfreq(4), fft.rfftfreq(7)],
        )

    check(transforms, *signals(3, 5, 6, dtype=dtype), tolerance=1e-6)


def test_the_real_terms_of_a_real_signal_have_an_exact_angle():
    check(lambda x: fft.rfft(x)[:, ::47].angle(), torch.randn(16, 94))


def test_a_dynamic_batch():
    batch = {0: Dim("batch", max=20)}
    also = [signals(1, 60), signals(20, 60)]
    check(every_kind, *signals(3, 60), dynamic=(batch, batch), also=also)


def test_a_dynamic_length():
    def transforms(x, z):
        return fft.rfft(x, norm="ortho"), fft.ifft(z), fft.irfft(z)

    length = {1: Dim("length", min=4, max=100)}
    also = [signals(2, each) for each in (4, 5, 47, 100)]
    check(transforms, *signals(2, 30), dynamic=(length, length), also=also)


@pytest.mark.parametrize("at_end", [False, True])
def test_transforms_stay_within_their_buffers(at_end):
    def transforms(x):
        return fft.irfft(fft.rfft(x), 47), fft.rfft(x[0], 91)

    x = torch.randn(3, 47)
    expected = transforms(x)
    run = Guarded(exported(transforms, x), host_target(), at_end)
    assert_matches(run([x.numpy()], [each.shape for each in expected]), expected)


def test_a_file_that_executorch_wrote():
    def transforms(x):
        return torch.view_as_real(fft.rfft2(x)), fft.irfft(fft.rfft(x))

    x, unchecked = torch.randn(3, 20), EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge(torch.export.export(Function(transforms), (x,)), compile_config=unchecked)
    assert_matches(rushlight.load(edge.to_executorch().buffer)(x), transforms(x))


class LogMel(nn.Module):
    """Whisper's front end, with random filters."""

    def __init__(self):
        super().__init__()
        self.register_buffer("filters", torch.rand(80, 201) ** 8)

    def forward(self, audio):
        spectrum = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)
        logs = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(logs, logs.max() - 8) + 4) / 4


def test_a_log_mel_front_end():
    samples = {1: 160 * Dim("frames", min=4, max=100)}
    check(LogMel(), torch.randn(2, 3200), dynamic=(samples,), also=[(torch.randn(2, 16000),)])


def test_short_time_transforms():
    def there_and_back(x, window):
        spectrum = torch.stft(x, 64, 16, window=window, normalized=True, return_complex=True)
        both_sides = torch.stft(
            x, 50, 20, 30, window[:30], False, onesided=False, return_complex=True
        )
        return spectrum, both_sides, torch.istft(spectrum * 1j, 64, 16, window=window)

    check(there_and_back, torch.randn(2, 320), torch.hann_window(64))
