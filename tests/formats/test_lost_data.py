"""Data that is lost never reads as zeros, and addresses are taken as users write them."""

import shutil

import pytest
from aiohttp import web
from numpy.testing import assert_array_equal

import xvox
from support.volumes import numbered, volume, write_ome_zarr

VALUES = numbered((16, 16, 16)) + 1
LEVELS = [(VALUES, (1, 1, 1), None)]


@pytest.mark.parametrize("shards", [None, (16, 16, 16)])
def test_an_emptied_chunk_or_shard(tmp_path, shards):
    store = write_ome_zarr(tmp_path / "a.zarr", LEVELS, shards=shards)
    (store / "s0/c/0/0/0").write_bytes(b"")
    with pytest.raises(OSError, match="empty or cut short"):
        xvox.open(store).compute()


def test_a_chunk_that_is_a_link_to_content_not_yet_fetched(tmp_path):
    store = write_ome_zarr(tmp_path / "a.zarr", LEVELS)
    (store / "s0/c/0/0/0").unlink()
    (store / "s0/c/0/0/0").symlink_to(tmp_path / "annex")
    with pytest.raises(OSError, match="fetch it"):
        xvox.open(store).compute()


def test_a_remote_store_removed_after_opening(tmp_path, server):
    store = write_ome_zarr(tmp_path / "a.zarr", LEVELS)
    da = xvox.open(f"{server.url}/a.zarr")
    shutil.rmtree(store)
    with pytest.raises(OSError, match="moved or deleted"):
        da.compute()


def test_a_remote_store_chunked_anew_after_opening(tmp_path, server):
    store = write_ome_zarr(tmp_path / "a.zarr", LEVELS)
    da = xvox.open(f"{server.url}/a.zarr")
    shutil.rmtree(store)
    write_ome_zarr(store, LEVELS, chunks=(16, 16, 16))
    with pytest.raises(OSError, match="changed since"):
        da[8:].compute()


def test_a_part_sent_with_status_200(tmp_path, server):
    def mislabelled(request):
        if "Range" not in request.headers:
            return None
        data = (tmp_path / request.match_info["path"]).read_bytes()
        span = range(len(data))[request.http_range]
        stated = f"bytes {span.start}-{span.stop - 1}/{len(data)}"
        return web.Response(body=data[request.http_range], headers={"Content-Range": stated})

    write_ome_zarr(tmp_path / "a.zarr", LEVELS, shards=(16, 16, 16))
    server.fault = mislabelled
    assert_array_equal(xvox.open(f"{server.url}/a.zarr"), VALUES)


def test_a_mistyped_url_is_not_reported_as_an_invalid_store(server):
    with pytest.raises(FileNotFoundError, match="Check the path"):
        xvox.validate_orientation(f"{server.url}/typo.zarr")


def test_reports_and_errors_leave_out_a_urls_secrets(tmp_path, server):
    write_ome_zarr(tmp_path / "a.zarr", LEVELS)
    report = xvox.validate_orientation(f"{server.url}/a.zarr?token=secret")
    assert report.to_dict()["input"] == f"{server.url}/a.zarr"
    with pytest.raises(FileNotFoundError) as raised:
        xvox.open(f"{server.url}/absent.nii?token=secret")
    assert "secret" not in str(raised.value)


def test_a_file_url_is_unquoted(tmp_path):
    target = tmp_path / "a b" / "é.zarr"
    volume(VALUES).vox.save(target.as_uri())
    assert_array_equal(xvox.open(target), VALUES)
    assert_array_equal(xvox.open(target.as_uri()), VALUES)


def test_levels_listed_coarsest_first_are_pointed_out(tmp_path):
    store = write_ome_zarr(
        tmp_path / "a.zarr", [(VALUES[::2, ::2, ::2], (2, 2, 2), (0, 0, 0)), *LEVELS]
    )
    with pytest.warns(xvox.XvoxWarning, match="level=1"):
        assert xvox.open(store, level=1).shape == VALUES.shape
