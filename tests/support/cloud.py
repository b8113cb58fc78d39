"""Stand-ins for gcsfs and adlfs on a local folder, with the habits that their sources show for each kind of bucket."""

import io
import os

import fsspec
from fsspec.implementations.local import LocalFileSystem


class _Bucket(fsspec.AbstractFileSystem):
    """It has a hierarchical namespace: an upload makes its folders, and they outlive their files."""

    cachable = False
    root = ""

    def ls(self, path, detail=True, **options):
        names = os.listdir(f"{self.root}/{path}") if os.path.isdir(f"{self.root}/{path}") else None
        return [self.info(path)] if names is None else [self.info(f"{path}/{name}") for name in names]

    def info(self, path, **options):
        return LocalFileSystem().info(f"{self.root}/{path}") | {"name": path}

    def _open(self, path, mode="rb", **options):
        if mode == "rb":
            file = _Download(f"{self.root}/{path}")
            file.details = self.info(path)
            return file
        return self.upload(f"{self.root}/{path}")

    def rm_file(self, path):
        os.unlink(f"{self.root}/{path}")


class _Download(io.FileIO):
    details = None


class GCSFile:
    """Publishes its object at `close`."""

    def __init__(self, path):
        self.path, self.data, self.closed = path, b"", False

    def write(self, data):
        self.data += bytes(data)

    def close(self):
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with open(self.path, "wb") as file:
            file.write(self.data)

    def discard(self):
        pass


class ZonalFile(GCSFile):
    """Replaces its object at the first write, and cannot be discarded."""

    def write(self, data):
        super().write(data)
        self.close()


class Google(_Bucket):
    protocol = ("gs", "gcs")
    upload = GCSFile

    def rmdir(self, path):
        os.rmdir(f"{self.root}/{path}")

    def mv_file(self, source, path):
        os.renames(f"{self.root}/{source}", f"{self.root}/{path}")
        os.makedirs(os.path.dirname(f"{self.root}/{source}"), exist_ok=True)


class Zonal(Google):
    """It has no copy, as no stand-in here has but `DataLake`."""

    upload = ZonalFile


class DataLake(_Bucket):
    protocol = ("abfs", "az")
    upload = GCSFile

    def rmdir(self, path):
        """adlfs removes only containers."""

    def rm_file(self, path):
        (os.rmdir if self.isdir(path) else os.unlink)(f"{self.root}/{path}")

    def cp_file(self, source, path, **options):
        file = self._open(path, "wb")
        file.write(self.cat_file(source))
        file.close()


def serve(kind, root):
    """Make `kind` serve its protocol in this process and its forks. Return the URL of the folder `root/bucket`."""
    (root / "bucket").mkdir()
    fsspec.register_implementation(kind.protocol[0], type(kind.__name__, (kind,), {"root": root}), clobber=True)
    return f"{kind.protocol[0]}://bucket"
