import io
import tarfile
import zipfile

import pytest

import tokenloom as tl


@pytest.fixture
def write(tmp_path):
    """A function that writes files, by name, as a zip, a tar or a folder."""

    def write(name, files):
        path = tmp_path / name
        files = {key: data.encode() if isinstance(data, str) else data for key, data in files.items()}
        if name.endswith(".zip"):
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                for key, data in files.items():
                    archive.writestr(key, data)
        elif name.endswith("gz"):
            with tarfile.open(path, "w:gz") as archive:
                for key, data in files.items():
                    info = tarfile.TarInfo(key)
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
        else:
            for key, data in files.items():
                (path / key).parent.mkdir(parents=True, exist_ok=True)
                (path / key).write_bytes(data)
        return path

    return write


@pytest.fixture
def load(tmp_path):
    """`presets.load` with a cache of the test's own."""
    return lambda name, source, **options: tl.presets.load(name, source, cache_dir=tmp_path / "cache", **options)
