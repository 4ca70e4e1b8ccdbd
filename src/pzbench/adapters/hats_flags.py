"""Subclasses of LSDB's catalogs for flags, which are faster to write as HATS."""

from typing import Any

from lsdb import Catalog
from lsdb.catalog.margin_catalog import MarginCatalog
from lsdb.core.search.region_search import PixelSearch

# Scores barely compress: HATS' default, level 15, takes about as long as the flagging itself.
_ZSTD_LEVEL = 1


class _PixelSearchShortcut:
    """Skips the search for every pixel with which LSDB starts a write.

    That search selects everything, but first compiles a Numba function, which takes seconds.
    """

    def search(self: Any, search: Any) -> Any:
        if type(search) is PixelSearch and set(search.pixels) == set(self.get_healpix_pixels()):
            return self
        return super().search(search)  # type: ignore[misc]


class FlagMargin(_PixelSearchShortcut, MarginCatalog):  # type: ignore[misc]
    """The flags of a catalog's margin."""


class FlagCatalog(_PixelSearchShortcut, Catalog):  # type: ignore[misc]
    """The lazy flags of an LSDB catalog."""

    def write_catalog(self, *arguments: Any, **options: Any) -> None:
        """`Catalog.write_catalog`, with light compression unless `write_table_kwargs` sets any."""
        table_options = options.pop("write_table_kwargs", None) or {}
        if not table_options.keys() & {"compression", "compression_level"}:
            table_options = {"compression_level": _ZSTD_LEVEL, **table_options}
        super().write_catalog(*arguments, write_table_kwargs=table_options, **options)


def convert_to_flag_catalog(flags: Catalog) -> Catalog:
    """Change the class of `flags` in place; catalogs that are derived from it inherit the class."""
    flags.__class__ = FlagCatalog
    if flags.margin is not None:
        flags.margin.__class__ = FlagMargin
    return flags
