"""The output file: a line for each row, in the rows' order, in OpenAI's batch format.

Its whole lines are all the state there is, so a run that is killed at any moment can go on.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from shardmesh_cli.batch.rows import ID_PREFIX, Json, Row
from shardmesh_common.errors import OperatorError

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()


class Results:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.written = self.failed = 0
        self._path = path
        self._file = file

    def skip_done(self, rows: Iterator[Row]) -> None:
        """Take from `rows` those that the file has, and drop a last line that was cut short."""
        if not self._path.is_file():
            return
        with self._path.open("rb") as earlier:
            for line in earlier:
                is_ours = _LINE_START.startswith(line[: len(_LINE_START)].rstrip(b"\0"))
                if is_ours and not line.endswith(b"\n"):
                    self._file.truncate(earlier.tell() - len(line))
                elif line.strip():
                    self._count(self._matching(line, next(rows, None)))

    def with_kept(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The rows, each with its result if that is no error. A failed row may have been edited."""
        with self._path.open("rb") as earlier:
            for line in earlier:
                if line.strip() and line.endswith(b"\n"):
                    result = self._matching(line, row := next(rows, None), or_error=True)
                    self._count(result)
                    assert row
                    yield row._replace(kept=None if result.get("error") else result)
        yield from rows

    def write(self, row: Row, status: int, reply: Any) -> None:
        """`status` is 0 for a row that was not sent."""
        error = reply.get("error")
        response = {"status_code": status, "request_id": reply.get("id", ""), "body": reply}
        result = row.kept or {
            "id": row.id,
            "custom_id": row.custom_id,
            "response": response if status else None,
            "error": error
            and {
                "code": error.get("code") or error.get("type"),
                "message": f"Line {row.line}: {error.get('message')}",
            },
        }
        try:
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()
        except OSError as fault:
            fix = "Fix that, then run the same command to resume."
            raise OperatorError(f"Cannot write {self._path}: {fault.strerror}. {fix}") from None
        self._count(result)

    def replace(self, path: Path) -> None:
        try:
            os.fsync(self._file.fileno())
            shutil.copymode(path, self._path)
            self._path.replace(path)
        except OSError as error:
            raise OperatorError(f"Cannot move {self._path} to {path}: {error.strerror}.") from None

    def _count(self, result: Json) -> None:
        self.written += 1
        self.failed += bool(result.get("error"))

    def _matching(self, line: bytes, row: Row | None, *, or_error: bool = False) -> Json:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(result := json.loads(line), dict) and row:
                is_failed = or_error and line.startswith(_LINE_START) and result.get("error")
                if is_failed or result.get("id") == row.id:
                    return result
        raise OperatorError(
            f"Result {self.written + 1} in {self._path} comes from another input or other flags. "
            "Delete the file to start over, or name another output file with -o."
        )


@contextlib.contextmanager
def open_results(path: Path) -> Iterator[Results]:
    try:
        file = path.open("ab")
    except OSError as error:
        raise OperatorError(f"Cannot write {path}: {error.strerror}.") from None
    try:
        if os.name == "posix" and path.is_file():
            _lock(file, path)
        yield Results(path, file)
    finally:
        with contextlib.suppress(OSError):  # a write that failed has been reported
            file.close()


@contextlib.contextmanager
def rewriting(path: Path) -> Iterator[Results]:
    """A file beside it that replaces it once complete. Until then, both can be resumed."""
    path = path.resolve()
    with open_results(new := path.with_name(f"{path.name}.retry")) as results:
        try:
            yield results
        except OperatorError:
            if not new.stat().st_size:
                new.unlink()
            raise
        results.replace(path)


def _lock(file: BinaryIO, path: Path) -> None:
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OperatorError(f"Another run is writing {path}. Wait for it, or stop it.") from None
    except OSError:  # a network file system without locks
        return
