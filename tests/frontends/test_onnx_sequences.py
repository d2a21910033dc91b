"""The options of recurrent layers and transforms that the standard has no cases for, against ONNX Runtime."""

import numpy as np
import pytest
from peer import agree, drawing, ours


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "Sigmoid", "Softsign"],
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4],
            },
        ),
        ("RNN", {"activations": ["Relu", "ScaledTanh"], "activation_alpha": [0.8], "activation_beta": [1.5]}),
    ],
)
def test_recurrent_layers(op_type, options):
    draw = drawing()
    rows = 5 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type]
    inputs = [draw(6, 3, 4), draw(2, rows, 4) / 2, draw(2, rows, 5) / 3, draw(2, 2 * rows), np.int32([6, 2, 4])]
    inputs += [draw(2, 3, 5), draw(2, 3, 5), draw(2, 15)] if op_type == "LSTM" else [draw(2, 3, 5)]
    agree(op_type, inputs, 2 + (op_type == "LSTM"), "", hidden_size=5, direction="bidirectional", **options)


def test_transforms():
    draw = drawing()
    agree("DFT", [draw(2, 9, 3, 2), np.int64(17), np.int64(1)], 1, "", inverse=1)
    agree("DFT", [draw(2, 3, 9, 1), np.int64(6)], 1, "", onesided=1)
    agree("STFT", [draw(2, 50, 1), np.int64(5), draw(20)], 1, "")
    agree("MelWeightMatrix", [*np.int64([40, 512, 16000]), *np.float32([20, 7600])], 1, "")


def test_the_stft_of_a_complex_signal():
    x = drawing()(1, 30, 2)
    exact = np.fft.fft(np.lib.stride_tricks.sliding_window_view(x @ [1, 1j], 8, -1)[:, ::4])
    [got] = ours("STFT", [x, np.int64(4), None, np.int64(8)], 1, "", onesided=0)
    np.testing.assert_allclose(got @ [1, 1j], exact, atol=1e-5)
