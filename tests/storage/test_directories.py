"""The marker file, the lock, and the paths that cannot be directories of results."""

import errno
import shutil
import signal
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxpg
from jaxpg.storage import directories
from jaxpg.storage.migrations import FORMAT_VERSION
from tests.helpers.experiments import make_editable_svrpg, run_one_seed
from tests.helpers.samples import DATA_DIRECTORY


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(DATA_DIRECTORY / "format-5", tmp_path / "sample")


@pytest.mark.parametrize("truncated_text", ["", '{"form', '{"format": 1'])
def test_truncated_marker_is_accepted_and_repaired(directory, truncated_text):
    marker = directory / directories.MARKER_FILE
    marker.write_text(truncated_text)
    assert jaxpg.load(directory).curves.trajectories.unique().tolist() == [0, 4, 8]
    with directories.lock_directory(directory):
        directories.write_record(directory, directories.read_record(directory))
    assert marker.read_text() == f'{{"format": {FORMAT_VERSION}}}'


@pytest.mark.parametrize(
    ("text", "message"),
    [("[unrelated]", r"not jaxpg's.*empty that file"), ('{"format": 99}', "format 99")],
)
def test_foreign_marker_is_rejected_and_preserved(directory, text, message):
    marker = directory / directories.MARKER_FILE
    marker.write_text(text)
    with pytest.raises(ValueError, match=message):
        jaxpg.load(directory)
    with pytest.raises(ValueError, match=message), directories.lock_directory(directory):
        pass
    assert marker.read_text() == text


def test_lock_excludes_a_second_writer_and_changes_no_file(directory):
    marker = directory / directories.MARKER_FILE

    def get_listing():
        return sorted(directory.iterdir()), marker.read_text(), marker.stat().st_mtime_ns

    expected = get_listing()
    for _ in range(2):  # The second iteration shows that the first released the lock.
        with directories.lock_directory(directory):
            with pytest.raises(ValueError, match="another process"):
                directories.lock_directory(directory).__enter__()
            assert get_listing() == expected
    assert get_listing() == expected


def test_lock_is_still_held_after_the_marker_is_upgraded(directory):
    with directories.lock_directory(directory):
        directories.write_record(directory, directories.read_record(directory))
        with pytest.raises(ValueError, match="another process"):
            directories.lock_directory(directory).__enter__()


def test_lock_of_an_earlier_release_excludes_writers_until_it_is_killed(directory, python):
    script = """
import fcntl, signal, sys
marker = open(sys.argv[1], "r+")
fcntl.flock(marker, fcntl.LOCK_EX)
print("locked", flush=True)
signal.pause()
"""
    process = python("-c", script, directory / directories.MARKER_FILE)
    assert process.stdout.readline() == "locked\n"
    with pytest.raises(ValueError, match="another process"):
        directories.lock_directory(directory).__enter__()
    process.kill()
    assert process.wait() == -signal.SIGKILL
    with directories.lock_directory(directory):
        pass


def test_file_system_without_flock_is_rejected(tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    with pytest.raises(ValueError, match=r"has no flock.*local disk"):
        directories.lock_directory(tmp_path).__enter__()


@pytest.mark.parametrize("url", ["gs://bucket/x", Path("s3://bucket/x"), "file:///x"])
def test_urls_are_rejected(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    algo = make_editable_svrpg()
    agent = jaxpg.Agent(algo.problem.policy, jnp.zeros(()), algo.problem.shapes.obs)
    for call in (
        agent.save,
        jaxpg.load,
        lambda url: jaxpg.run(algo, tensorboard=url),
        lambda url: run_one_seed(algo, url),
    ):
        with pytest.raises(ValueError, match="is a URL"):
            call(url)
    assert not list(tmp_path.iterdir())
