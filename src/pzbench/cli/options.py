"""Options that several commands share."""

from typing import Annotated

from typer import Option

from pzbench.common.errors import InputError

Backend = Annotated[str, Option(metavar="torch|tf|jax|numpy", help="The framework to train in.")]
SpecName = Annotated[
    str, Option("--spec", metavar="quick|steady|paper|FILE.toml", help="What to train.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key of the spec. May be repeated."),
]
Grid = Annotated[
    list[str] | None,
    Option(metavar="KEY=A,B,...", help="Values of a spec key to try. May be repeated."),
]
CatalogNames = Annotated[
    list[str] | None,
    Option("--catalog", metavar="NAME|FILE", help="mock, cosmos, hsc-4k, or files (repeat it)."),
]
Bands = Annotated[str | None, Option(metavar="A,B,...", help="Columns of magnitudes, in order.")]
Errors = Annotated[str | None, Option(metavar="A,B,...", help="A column of errors per band.")]
Extra = Annotated[str | None, Option(metavar="A,B,...", help="Further input columns.")]
Redshift = Annotated[str | None, Option(metavar="COL", help="Column of true redshifts.")]
Photoz = Annotated[str | None, Option(metavar="COL", help="Column of another code's photo-z.")]
PhotozFile = Annotated[
    list[str] | None,
    Option(
        metavar="FILE",
        help="The output of BPZ, EAZY or LePhare, a qp file, or any table that holds the photo-z. "
        "Rows are paired by ID. May be repeated.",
    ),
]
PhotozId = Annotated[str | None, Option(metavar="COL", help="Column of IDs in the photo-z file.")]
Id = Annotated[str | None, Option("--id", metavar="COL", help="Column of galaxy IDs.")]
NotDetected = Annotated[
    str | None, Option(metavar="V,W,...", help="Values that mean not detected, such as nan.")
]
NotObserved = Annotated[
    str | None, Option(metavar="V,W,...", help="Values that mean not observed, such as 99.")
]
Fluxes = Annotated[bool, Option("--fluxes", help="The bands are fluxes, in any unit.")]
Preset = Annotated[
    str | None,
    Option(metavar="NAME", help="Column names and cuts: cosmos, cosmos2015, hsc, lsst or mock."),
]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda", help="auto takes a GPU if any.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Work on this Dask cluster.")]
Workers = Annotated[int | None, Option(min=1, max=1024, metavar="N", help="Local processes.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Also replace files that pzbench did not write; never inputs.")
]
PoolConfigurations = Annotated[
    bool,
    Option(
        "--pool-configurations",
        help="Average a backend's runs even if their framework versions or devices differ.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]


def parse_spec_overrides(assignments: list[str] | None, **options: object) -> dict[str, object]:
    """Return the spec keys from --set, overridden by the `options` that are set."""
    from pzbench.common.spec_files import parse_settings

    overrides = {key: value for key, value in options.items() if value is not None}
    return parse_settings(assignments or []) | overrides


def unpack_single_catalog(catalogs: list[str] | None) -> str | list[str] | None:
    """A single name may be that of a built-in catalog, which a list cannot hold."""
    return catalogs[0] if catalogs and len(catalogs) == 1 else catalogs


def parse_grid(assignments: list[str] | None) -> dict[str, list[object]]:
    """Parse each KEY=A,B. The values are TOML, or else words, and a repeated key adds to them."""
    from pzbench.common.galaxies.catalog_input import parse_names
    from pzbench.common.spec_files import parse_value

    values_by_key: dict[str, list[object]] = {}
    for assignment in assignments or []:
        key, _, text = map(str.strip, assignment.partition("="))
        if not isinstance(values := parse_value(f"[{text}]"), list):
            values = [parse_value(word) for word in parse_names(text)]
        if not (key and values):
            raise InputError(
                f"--grid {assignment} lists no values of a key. Write e.g. classifier.w_z2=1,5,10."
            )
        values_by_key.setdefault(key, []).extend(values)
    return values_by_key


def print_json(value: object) -> None:
    from pydantic_core import to_json

    print(to_json(value, indent=2).decode())
