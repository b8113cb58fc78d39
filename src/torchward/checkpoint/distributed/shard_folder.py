"""The folder of a sharded checkpoint, which appears complete or not at all, on a disk or in a bucket."""

import errno
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from torchward.checkpoint import layout
from torchward.checkpoint.distributed.ranks import RankGroup
from torchward.findings import SaveError
from torchward.record.save_report import SaveReport
from torchward.serialization.archive import RawBytes
from torchward.serialization.saving import store
from torchward.storage import folders, locations
from torchward.storage.failure import save_error
from torchward.storage.folders.transaction import FolderTransaction, OtherRankError

_NOT_SHARED = "The ranks do not see the same folder. Save to a shared file system, or to object storage"


@dataclass(frozen=True)
class ShardFolder:
    """Files written to `path` will appear at `target`. The names `taken` belong to a checkpoint that is still valid."""

    path: str
    target: str
    taken: frozenset[str] = frozenset()

    def finish(self, index: RawBytes, shards: list[str]) -> int:
        """Write the index, on rank 0 once every shard is durable, and return its size."""
        in_bucket = folders.is_in_bucket(self.target)
        with _as_save_error(self.target):
            if in_bucket and not {entry.name for entry in locations.entries(self.path)} >= set(shards):
                raise SaveError(errno.ENOENT, _NOT_SHARED, self.target)
            store(locations.join(self.path, layout.METADATA_FILE), index, asked_for=self.target)
            if in_bucket:
                folders.finish_upload(self.path, [*shards, layout.METADATA_FILE])
        return index.size


def new_folder(path: str, ranks: RankGroup) -> AbstractContextManager[ShardFolder]:
    """Enter this on every rank. The folder is committed if the block succeeds. Otherwise all raise the same error."""
    return _upload(path, ranks) if folders.is_in_bucket(path) else _transaction(path, ranks)


@contextmanager
def _upload(url: str, ranks: RankGroup) -> Iterator[ShardFolder]:
    def begin() -> frozenset[str]:
        with _as_save_error(url):
            return folders.begin_upload(url)

    def make() -> None:
        with _as_save_error(url):
            folders.make_folder(url)

    taken = ranks.on_first(begin)
    try:
        if not locations.is_url(url):  # The mount of another machine may not show the new folder yet.
            ranks.on_all(make)
        yield ShardFolder(url, url, taken)
    except BaseException:
        if ranks.rank == 0:
            folders.discard_upload(url)
        raise


@contextmanager
def _transaction(path: str, ranks: RankGroup) -> Iterator[ShardFolder]:
    def require_shared() -> None:
        if target != save.path or (first is not None and not os.path.isdir(first)):
            raise SaveError(errno.ENOENT, _NOT_SHARED, path)

    def raise_failure() -> None:
        if failure is not None:
            raise save_error(failure, path, rank=ranks.rank)

    failure = None
    save = FolderTransaction(path, SaveReport(path), staged=True, dedicated=True, strict=True)
    try:
        with save.receiving_files():
            if ranks.rank == 0:
                save.make()
            target, first = ranks.on_first(lambda: (save.path, save.folder if os.path.isdir(save.folder) else None))
            ranks.on_all(require_shared)
            yield ShardFolder(save.folder, path)
        try:
            with suppress(OtherRankError):
                save.commit(ranks.all_gather)
        except OSError as error:
            failure = error
    finally:
        save.abort()
    ranks.on_all(raise_failure)


@contextmanager
def _as_save_error(path: str) -> Iterator[None]:
    try:
        yield
    except SaveError:
        raise
    except OSError as error:
        raise save_error(error, path, rank=0) from None
