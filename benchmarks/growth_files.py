"""Measure how the time to list a folder, and to read a wide CSV file, grows with ten times the files or columns."""

import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from finetune.config.schema import ReadOptions, Source
from finetune.data.rows import RowReader, read_chunks
from finetune.data.sources import list_files

GROWTH, LIMIT = 10, 15


def folder_times(files: int = 1000) -> tuple[float, float]:
    """Return the seconds to list a folder of that many files, half of them held out, and one of ten times as many."""

    def job(folder: Path, count: int) -> Callable[[], object]:
        for number in range(count):
            (folder / f"{('train', 'test')[number % 2]}-{number}.jsonl").touch()
        return partial(list_files, Source(path=str(folder)), held_out=False)

    return _seconds(job, files), _seconds(job, GROWTH * files)


def wide_csv_times(columns: int = 2000) -> tuple[float, float]:
    """Return the seconds to read 20 rows of a table with that many columns, and of one with ten times as many."""

    def job(folder: Path, count: int) -> Callable[[], object]:
        names = ["prompt", "response", *(f"feature {number}" for number in range(count))]
        (path := folder / "wide.csv").write_text(",".join(names) + "\n" + ("q,a" + ",1" * count + "\n") * 20)
        reader = RowReader(folder, options := ReadOptions(), pairs=False)
        return lambda: [reader.read(record) for chunk in read_chunks([path], None, options) for record in chunk.records]

    return _seconds(job, columns), _seconds(job, GROWTH * columns)


def _seconds(job: Callable[[Path, int], Callable[[], object]], size: int) -> float:
    """Return the least processor time of three runs of what `job` sets up in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        return min(timeit.repeat(job(Path(folder), size), timer=time.process_time, repeat=3, number=1))


def main() -> int:
    """Print both measurements, and fail if a time grows by more than the limit."""
    times = {"Listing a folder": folder_times(), "Reading a wide CSV": wide_csv_times()}
    for name, (small, large) in times.items():
        print(f"{name}: {small:.3f} s, and {large:.3f} s at {GROWTH} times the size ({large / small:.1f} times)")
    return any(large > LIMIT * small for small, large in times.values())


if __name__ == "__main__":
    raise SystemExit(main())
