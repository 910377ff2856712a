"""Replacing several files of a folder in one step, which no interruption can leave half done.

The folder itself cannot be renamed: it may be a mount point or the current directory, and holds
other files too. So a hidden folder inside it gets `new/`, `old/` (hard links of the files that go)
and a link `current -> old`. Each affected name becomes a link through `current`, which dangles on
the side that lacks the file. One rename points `current` at `new`: that is the commit. Settling
then puts the files of the current side in place of the links.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lowprec.files import atomic

SUFFIX = ".lowprec-swap"


def entries(folder: Path) -> list[Path]:
    """What a folder holds, less what an unsettled swap adds."""
    return sorted(path for path in folder.iterdir() if path.suffix != SUFFIX and is_present(path))


def is_present(path: Path) -> bool:
    """Whether anything has this name. A swap's dangling link stands for an absent file."""
    return path.exists() or (path.is_symlink() and f"{SUFFIX}{os.sep}" not in os.readlink(path))


@contextmanager
def swapping(folder: Path) -> Iterator["Swap"]:
    """Fill the swap's `new` and commit it. What a killed process left is settled first."""
    hidden = atomic.hidden_name(folder, SUFFIX)
    with atomic.reported_as(folder, hidden), Swap(hidden).held() as swap:
        for other in set(folder.glob(f".*{SUFFIX}")) - {hidden}:
            with Swap(other).held():
                pass
        swap.prepare()
        yield swap


class Swap:
    """One hidden folder. A `place` is the path of a file, relative to the folder that it is for."""

    def __init__(self, hidden: Path) -> None:
        from filelock import FileLock  # It is slow to import.

        self._hidden, self._folder = hidden, hidden.parent
        self.new, self._old, self._current = hidden / "new", hidden / "old", hidden / "current"
        self._lock = FileLock(hidden / "lock", timeout=0)
        self._why_no_links: str | None = None

    @contextmanager
    def held(self) -> Iterator["Swap"]:
        """Lock the swap against other processes, and afterwards settle and remove it."""
        try:
            lock = self._lock.acquire()
        except TimeoutError:
            raise OSError(errno.EBUSY, "Another run is writing here", str(self._folder)) from None
        with lock:
            try:
                yield self
                self._finish()
            finally:  # Also where the interruption came while it was finishing.
                self._finish()

    def prepare(self) -> None:
        self.new.mkdir()
        self._old.mkdir()
        try:
            self._link(self._current, self._old.name)
        except OSError as error:
            self._why_no_links = error.strerror

    def check(self, old: Collection[Path]) -> None:
        """Refuse now what `commit` would."""
        if old and self._why_no_links:
            raise ValueError(
                f"the files in {self._folder} cannot be replaced in one step, since no symbolic "
                f"link can be made there ({self._why_no_links}); write to a new folder instead"
            )

    def commit(self, old: Collection[Path]) -> None:
        """Remove the places in `old` and add the files of `new`, which may land only on those."""
        self.check(old)
        new = _places(self.new)
        for place in new:
            atomic.flush_to_disk(self.new / place)
        if self._why_no_links:
            self.new.rename(self._current)
            return
        for place in old:
            self._keep(place)
        for place in sorted({*old, *new}):
            self._link(self._folder / place, self._through_current(place))
        self._link(self._current, self.new.name)

    def _keep(self, place: Path) -> None:
        path, kept = self._folder / place, self._old / place
        kept.parent.mkdir(parents=True, exist_ok=True)
        if target := _target(path):
            kept.symlink_to(os.path.join(self._way_back(place), target))
            return
        try:
            os.link(path, kept)
        except OSError:  # Linux links no file of another user's, and some file systems none at all.
            shutil.copy2(path, kept)

    def _finish(self) -> None:
        self._settle()
        self._lock.release()  # On NFS and Windows, an open file would keep its folder.
        shutil.rmtree(self._hidden, ignore_errors=True)

    def _settle(self) -> None:
        """Put real files in place of the links. It can be stopped and run again safely."""
        if not self._current.is_symlink():
            self._move_in()
            return
        for place in sorted({*_places(self._old), *_places(self.new)}):
            path, real = self._folder / place, self._current / place
            if _target(path) == self._through_current(place):
                if target := _target(real):
                    self._link(path, target.removeprefix(self._way_back(place)))
                elif real.exists():
                    os.replace(real, path)
                else:
                    path.unlink()
            for inner in place.parents[:-1]:
                with suppress(OSError):  # Only a folder that is left empty goes.
                    (self._folder / inner).rmdir()

    def _move_in(self) -> None:
        """Settle a commit without links. No model opens until the weights, which come last."""
        for place in sorted(_places(self._current), key=lambda p: p.suffix == ".safetensors"):
            if not os.path.lexists(path := self._folder / place):
                path.parent.mkdir(parents=True, exist_ok=True)
                os.replace(self._current / place, path)

    def _link(self, path: Path, target: str) -> None:
        """Whatever is at `path` becomes a link, in one step."""
        link = atomic.hidden_name(self._hidden, ".link")
        os.symlink(target, link)
        path.parent.mkdir(parents=True, exist_ok=True)
        os.replace(link, path)

    def _through_current(self, place: Path) -> str:
        return os.path.relpath(self._current / place, self._folder / place.parent)

    def _way_back(self, place: Path) -> str:
        """What a relative link needs in front of it, to lead from `old` where it led before."""
        return os.path.relpath(self._folder / place.parent, self._old / place.parent) + os.sep


def _target(path: Path) -> str | None:
    return os.readlink(path) if path.is_symlink() else None


def _places(side: Path) -> list[Path]:
    paths = (path for path in side.rglob("*") if path.is_symlink() or not path.is_dir())
    return [path.relative_to(side) for path in paths]
