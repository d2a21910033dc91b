"""What the generic check cannot see in the operators on images: ties, odd data, layouts and open sizes."""

import numpy as np
import pytest

import opwright as ow

rng = np.random.default_rng(0)


def cpu(array, dtype="float32"):
    return ow.tensor(np.asarray(array, dtype), device="cpu")


def noise(*shape):
    return rng.standard_normal(shape, np.float32)


def channels_last(array, device):
    return ow.tensor(np.ascontiguousarray(array.transpose(0, 2, 3, 1)), device=device).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [False, True])
def test_the_nearest_element_of_a_tie_is_pytorchs(padding, aligned):
    torch = pytest.importorskip("torch")
    x = noise(1, 1, 4 + aligned, 8 + aligned)
    grid = np.float32(rng.integers(-48, 48, (1, 20, 20, 2)) / 16)
    expected = torch.nn.functional.grid_sample(torch.tensor(x), torch.tensor(grid), "nearest", padding, aligned)
    assert np.array_equal(ow.grid_sample(cpu(x), cpu(grid), "nearest", padding, aligned).numpy(), expected.numpy())


def test_wild_coordinates_read_nothing_outside_the_image(device):
    x = ow.ones((1, 16, 4, 4), device=device)
    wild = [np.inf, -np.inf, 1e30, -3e9, np.nan]
    grid = ow.tensor(np.float32([[[[0, 0], *([each, 0] for each in wild)]]]), device=device)
    assert ow.grid_sample(x, grid).numpy()[0, 0, 0, :-1].tolist() == [1, 0, 0, 0, 0]
    boxes = ow.tensor(np.float32([[0, 0, 0, 4, 4], *([0, -each, 0, each, each] for each in wild)]), device=device)
    pooled = ow.roi_align(x, boxes, 1).numpy()[:, 0, 0, 0]
    assert pooled[0] == pytest.approx(1) and pooled[3] == 0


@pytest.mark.parametrize("pool", [ow.roi_align, ow.roi_pool])
@pytest.mark.parametrize("image", [2, -1, np.nan])
def test_a_region_of_a_missing_image_raises(pool, image):
    with pytest.raises(IndexError, match="the batch has 2"):
        pool(cpu(noise(2, 3, 4, 4)), cpu([[image, 0, 0, 2, 2]]), 2).numpy()


def test_a_chain_of_suppressions_crosses_chunks(device):
    """Each box overlaps only its neighbours, so its fate depends on every box before it."""
    left = np.arange(530, dtype=np.float32)
    boxes = ow.tensor(np.stack([left, left * 0, left + 2, left * 0 + 1], 1), device=device)
    assert ow.nms(boxes, ow.tensor(-left, device=device), 0.3).numpy().tolist() == list(range(0, 530, 2))


def test_nms_without_a_size_is_as_long_as_its_longest_list():
    boxes = cpu([[0, 0, 2, 2], [0, 0, 2, 2], [5, 5, 6, 6]])
    assert ow.nms(boxes, cpu([[1, 2, 3], [2, 1, 0]]), 0.5, score_threshold=0).numpy().tolist() == [[2, 1], [0, -1]]
    assert ow.nms(boxes[:0], cpu([]), 0.5).shape == (0,)
    with pytest.raises(ow.Error, match="size="):
        ow.compile(lambda boxes: ow.nms(boxes, boxes[:, 0], 0.5))(boxes)


def test_channels_last_images_give_the_same_results(device):
    x = noise(2, 32, 64, 64)
    grid = ow.tensor(noise(2, 5, 7, 2), device=device)

    @ow.compile
    def all_of(x):
        return ow.grid_sample(x, grid), ow.group_norm(x, 4), ow.batch_statistics(x)[1]

    expected = [ow.grid_sample.definition.reference(x, grid.numpy()), ow.group_norm.definition.reference(x, 4)]
    for found, wanted in zip(all_of(channels_last(x, device)), [*expected, x.var((0, 2, 3))]):
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-4)


def doubled(x):
    return [2 * n for n in x.shape[2:]]


OPEN = {
    "ceil_mode": lambda x: ow.avg_pool2d(x, 3, 2, 1, True, False),
    "max_pool_back": lambda x: ow.max_pool_back(
        ow.max_pool2d(x, 3, 2), ow.max_pool_indices(x, (3, 3), 2), x.shape[2:], 3, 2
    ),
    "adaptive": lambda x: ow.adaptive_avg_pool2d(x, 7) + ow.adaptive_max_pool2d(x, 7),
    "nearest": lambda x: ow.resample(x, scales=(1.5, 2), coordinates="asymmetric"),
    "bilinear": lambda x: ow.interpolate(x, doubled(x), "bilinear", True),
    "interpolate_back": lambda x: ow.interpolate_back(x, [n // 2 for n in x.shape[2:]], "bilinear"),
    "fold": lambda x: ow.fold(ow.unfold(x, 3, 1, 1), x.shape[2:], 3, 1, 1),
    "pad": lambda x: ow.pad(x, [(0, 0), (0, 0), *((0, -n % 7) for n in x.shape[2:])], "reflect"),
    "grid_sample": lambda x: ow.grid_sample(x, ow.affine_grid(x[:, 0, :2, :3], x.shape)),
    "conv_weight_back": lambda x: ow.conv_weight_back(x, x, 3, padding=1, groups=3),
}


@pytest.mark.parametrize("name", OPEN)
def test_one_plan_serves_other_batches_and_image_sizes(name):
    traces = []

    @ow.compile(dynamic=[("batch", None, "height", "width")])
    def function(x):
        traces.append(x)
        return OPEN[name](x)

    for batch, *size in (2, 40, 52), (3, 49, 37), (4, 36, 63):
        x = cpu(noise(batch, 3, *size))
        found = function(x).numpy()
    np.testing.assert_allclose(found, OPEN[name](x).numpy(), rtol=1e-4, atol=1e-4)
    assert len(traces) == 1
