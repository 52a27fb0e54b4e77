"""Direct reads of HDF5 arrays, against h5py's own."""

import os

import h5py
import numpy as np
import pytest

from scimpute_tools._numerics.plain_hdf5 import PlainArray

pytestmark = pytest.mark.skipif(not hasattr(os, "pread"), reason="h5py reads everything on this system")
VALUES = np.random.default_rng(0).integers(100, size=5000)


def stored(path, dtype="f4", **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("values", data=VALUES.astype(dtype), **options)
    return h5py.File(path)


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i8", ">i4"])
@pytest.mark.parametrize("chunks", [None, (64,), (3001,)])
def test_spans_across_chunks(tmp_path, dtype, chunks):
    starts, ends = np.array([[0, 10], [10, 10], [10, 700], [2990, 3100], [64, 128], [4999, 5000]]).T
    with stored(tmp_path / "plain.h5", dtype, chunks=chunks) as file:
        found = PlainArray.of(file["values"]).gather(starts, ends)
    np.testing.assert_array_equal(
        found, np.concatenate([VALUES[slice(*span)] for span in zip(starts, ends, strict=True)])
    )


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"shuffle": True}, {"fletcher32": True}])
def test_filtered_arrays_are_left_to_h5py(tmp_path, options):
    with stored(tmp_path / "filtered.h5", **options) as file:
        assert PlainArray.of(file["values"]) is None


@pytest.mark.parametrize("chunks", [None, (64,)])
def test_unwritten_parts_are_left_to_h5py(tmp_path, chunks):
    with h5py.File(tmp_path / "holes.h5", "w") as file:
        file.create_dataset("values", (1000,), "f4", chunks=chunks)
    with h5py.File(tmp_path / "holes.h5") as file:
        assert PlainArray.of(file["values"]) is None


def test_a_file_that_was_cut_or_closed_gives_an_error(tmp_path):
    with stored(tmp_path / "plain.h5") as file:
        array, span = PlainArray.of(file["values"]), (np.array([0]), np.array([5000]))
        os.truncate(tmp_path / "plain.h5", 10_000)
        with pytest.raises(OSError, match="damaged"):
            array.gather(*span)
    with pytest.raises(OSError, match="closed"):
        array.gather(*span)
