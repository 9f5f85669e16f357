"""The speedups in Ray's actors."""

import pytest

pytest.importorskip("torchvision")
pytestmark = pytest.mark.xdist_group("ray")

from speedups_data import IMAGE_PATHS, Stream, assert_as_stock, image_folder  # noqa: E402
from speedups_kit import write_folder  # noqa: E402


@pytest.mark.slow
def test_pictures_have_stocks_bits_and_draws(load, tmp_path):
    write_folder(tmp_path, 16)
    taken = assert_as_stock(load(image_folder(tmp_path)))
    assert {taken[name] for name in (*IMAGE_PATHS, "random crop")} == {32}
    assert {*assert_as_stock(load(Stream(tmp_path)))} >= IMAGE_PATHS
    assert assert_as_stock(load(image_folder(tmp_path), speedups=False)) == {}
