"""Matrices that other libraries have quantised keep their values, and their size."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import quantizers

import opwright as ow
from opwright.errors import ModelError
from opwright.models.formats.derived import in_float32, loaded
from opwright.models.formats.fields import Fields
from opwright.models.formats.quantized.methods import plain_weights
from opwright.models.formats.safetensors import read_safetensors

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}


def made(config, shape=(192, 256), **options):
    rng = np.random.default_rng(0)
    return quantizers.MAKERS[config["quant_method"]](rng.normal(0, 0.02, shape), config, rng, **options)


def opened(folder, tensors, config, name="weight"):
    quantizers.save({f"m.{key}": x for key, x in tensors.items()}, folder / "model.safetensors")
    weights = plain_weights(read_safetensors(folder), Fields({"quantization_config": config}, folder / "config.json"))
    assert list(weights) == [f"m.{name}"]
    return weights[f"m.{name}"]


def bits_of(weight):
    return 8 * weight.nbytes / np.prod(weight.shape)


@pytest.mark.parametrize(
    ("config", "columns", "bits"),
    [
        (GPTQ, 256, 4.25),
        (GPTQ | {"group_size": -1}, 256, 4.25),
        (GPTQ | {"group_size": 64, "sym": False}, 256, 5),
        (GPTQ | {"group_size": 64, "sym": False, "checkpoint_format": "gptq_v2"}, 256, 5),
        (GPTQ | {"sym": False}, 192, 5),  # the last group is short
        (GPTQ | {"group_size": 32}, 256, 5),
        (GPTQ | {"group_size": 16}, 256, 32),
        (GPTQ | {"bits": 8, "sym": False}, 256, 8.5),
        (GPTQ | {"bits": 3}, 256, 4.25),
        (GPTQ | {"bits": 3, "group_size": 64, "sym": False}, 256, 5),
        (GPTQ | {"bits": 2}, 256, 2.25),
        (AWQ, 256, 5),
        (FP8, 256, 8.25),
        (FP8, 200, 32),
        ({"quant_method": "fp8"}, 256, 8.25),
        ({"quant_method": "fbgemm_fp8"}, 256, 8.25),
    ],
    ids=str,
)
def test_values_are_exact(tmp_path, config, columns, bits):
    tensors, values = made(config, (192, columns))
    weight = opened(tmp_path, tensors, config)
    assert bits_of(weight) == bits
    np.testing.assert_array_equal(in_float32(weight).read(), values)


def test_e5m2_becomes_float32(tmp_path):
    tensors, values = made(FP8, dtype=ml_dtypes.float8_e5m2)
    np.testing.assert_array_equal(opened(tmp_path, tensors, FP8).read(), values)


def test_fp8_nan_is_refused(tmp_path):
    tensors, _ = made(FP8)
    tensors["weight"][3, 5] = np.nan
    with pytest.raises(ModelError, match=r"'m\.weight' holds a NaN"):
        opened(tmp_path, tensors, FP8).read()


def test_act_order_sorts_the_columns_by_group(tmp_path):
    config = GPTQ | {"desc_act": True}
    tensors, values = made(config)
    weight = opened(tmp_path, tensors, config)
    np.testing.assert_array_equal(weight.read(), values)
    np.testing.assert_array_equal(in_float32(weight.by_row[""]).read(), values[:, weight.shared["_order"].read()])
    assert bits_of(weight.by_row[""]) == 4.25


def test_fp8_experts_in_one_tensor(tmp_path):
    tensors, values = made(FP8, (384, 256))
    experts = {"up": tensors["weight"].reshape(3, 128, 256), "up_scale_inv": tensors["weight_scale_inv"][:, None]}
    np.testing.assert_array_equal(in_float32(opened(tmp_path, experts, FP8, "up")).read(), values.reshape(3, 128, 256))


@pytest.mark.parametrize("rows", [1, 40])
def test_fp8_multiplies_on_every_device(tmp_path, device, rows):
    tensors, values = made(FP8)
    w = pickle.loads(pickle.dumps(loaded(opened(tmp_path, tensors, FP8), device))).to(device)
    x = np.random.default_rng(0).integers(-127, 128, (rows, 256)).astype(np.float32)
    x[:, ::32] = 127  # so that rounding to int8 changes nothing
    found = ow.linear(ow.tensor(x, device=device), w).numpy()
    assert (abs(found - x @ values.T) <= 2.0**-9 * (abs(x) @ abs(values).T)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "bits"),
    [
        ({"num_bits": 4, "strategy": "group", "group_size": 128}, 4.25),
        ({"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False}, 5),
        ({"num_bits": 3, "strategy": "channel"}, 4.25),
        ({"num_bits": 8, "strategy": "channel", "symmetric": False}, 8.5),
        ({"num_bits": 8, "strategy": "channel", "format": "int-quantized"}, 8.25),
        ({"num_bits": 8, "strategy": "tensor", "symmetric": False, "format": "int-quantized"}, 8.5),
        ({"type": "float", "strategy": "tensor", "format": "float-quantized"}, 8.25),
        ({"type": "float", "strategy": "channel", "format": "float-quantized"}, 8.25),
        ({"type": "float", "strategy": "block", "block_structure": [128, 128], "format": "float-quantized"}, 8.25),
        ({"type": "float", "num_bits": 4, "group_size": 32, "format": "mxfp4-pack-quantized"}, 4.25),
        ({"type": "float", "num_bits": 8, "group_size": 32, "format": "mxfp8-quantized"}, 9),
    ],
    ids=str,
)
def test_agrees_with_compressed_tensors(tmp_path, scheme, bits):
    torch = pytest.importorskip("torch")
    library = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    scheme = dict(scheme)
    form = scheme.pop("format", "pack-quantized")
    is_mx = form.startswith("mx")
    settings = QuantizationArgs(**scheme, **({"scale_dtype": torch.uint8} if is_mx else {}))
    grids = {"tensor": (1,), "channel": (192, 1), "block": (2, 2), "group": (192, 256 // scheme.get("group_size", 1))}
    torch.manual_seed(0)
    powers = torch.randint(-3, 0, grids[settings.strategy])
    scales = 2.0**powers * (1 if is_mx else torch.randint(8, 16, powers.shape) / 8)
    module = {"weight": torch.randn(192, 256), "weight_scale": scales}
    if not settings.symmetric:
        module["weight_zero_point"] = torch.randint(-8, 8, scales.shape, dtype=torch.int8)
    compressor = library.BaseCompressor.get_value_from_registry(form)
    targets = QuantizationScheme(targets=["Linear"], weights=settings)
    stored = compressor.compress(module, targets)
    tensors = {
        key: x.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) if "float8" in str(x.dtype) else x.numpy()
        for key, x in stored.items()
    }
    weight = opened(tmp_path, tensors, COMPRESSED | {"format": form, "config_groups": {"0": {"weights": scheme}}})
    assert bits_of(weight) == bits
    np.testing.assert_array_equal(in_float32(weight).read(), compressor.decompress(stored, targets)["weight"].float())


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantization_config.quant_method is 'bitsandbytes', and must be one of"),
        ({"bits": 4}, "quant_method is missing"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, "'m.qzeros' is not symmetric"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (AWQ, r"'m.scales' is float16 \(2, 192\), but its quantisation calls for"),
        (COMPRESSED | {"format": "nvfp4-pack-quantized"}, "format is 'nvfp4-pack-quantized'"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, "rotated weights"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored sparse"),
        (FP8, "'m.qweight' does not fit the quantization_config of config.json: fp8 has no such tensor"),
        (None, "'m.qweight' does not fit the quantization_config of config.json: it has none"),
    ],
    ids=str,
)
def test_settings_that_cannot_be_followed_are_named(tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        opened(tmp_path, made(GPTQ)[0], config).read()


@pytest.mark.parametrize(
    ("config", "key", "change", "cause"),
    [
        (GPTQ, "scales", None, "lacks 'm.scales'"),
        (GPTQ | {"desc_act": True}, "g_idx", None, "lacks 'm.g_idx'"),
        (GPTQ, "g_idx", lambda x: x + 1, "names groups 1 to 2, of 2"),
        (GPTQ, "qzeros", lambda x: x[:, :1], "does not fit"),
        (FP8, "weight_scale_inv", None, "lacks 'm.weight_scale'"),
        (FP8, "weight_scale_inv", lambda x: x[:, [0, 0, 0]], "3 scales for an axis of 256"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, config, key, change, cause):
    tensors, _ = made(config)
    old = tensors.pop(key)
    with pytest.raises(ModelError, match=cause):
        opened(tmp_path, tensors | ({key: change(old)} if change else {}), config)
