"""`dynens cache`: show the cache's location and size, or clear it."""

from argparse import ArgumentParser
from contextlib import suppress
from itertools import chain
from pathlib import Path

from rich.filesize import decimal

from dynens.utils.text import escape_control_characters


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("dynens cache", description="Show the cache's location and size, or clear it.")
    parser.add_argument("directory", nargs="?", type=Path, help="a run's cache_dir, if it is not the default")
    parser.add_argument("--clear", action="store_true", help="delete the cache entries, but no other files")
    args = parser.parse_args(arguments)

    # Imported here so that --help is fast.
    from dynens.pool.cache import Cache, get_default_cache_directory

    if args.directory and not args.directory.is_dir():
        remedy = "Did you mean --clear?" if str(args.directory) == "clear" else "Pass a run's cache_dir."
        raise FileNotFoundError(f"{args.directory} is not a directory. {remedy}")
    cache = Cache((args.directory or get_default_cache_directory()).resolve())
    print(escape_control_characters(f"{cache.directory}: {format_cache_size(cache.list_files())}"))
    if args.clear:
        n_locked = cache.clear_entries()
        print(f"Cleared, except for {n_locked} that a run is writing." if n_locked else "Cleared.")


def format_cache_size(paths_by_key: dict[str, list[Path]]) -> str:
    """Return the number of entries and their total size, as in "3 entries, 1.2 MB"."""
    n_entries = sum(any(path.suffix == ".safetensors" for path in paths) for paths in paths_by_key.values())
    n_bytes = 0
    for path in chain.from_iterable(paths_by_key.values()):
        # A concurrent run may have just renamed a temporary file.
        with suppress(FileNotFoundError):
            n_bytes += path.stat().st_size
    return f"{n_entries:,} {'entry' if n_entries == 1 else 'entries'}, {decimal(n_bytes)}"
