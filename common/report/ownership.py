"""Signature checks for the figures, pages and report directories that pzbench writes."""

import re
from base64 import b64encode
from functools import partial
from html import unescape
from pathlib import Path

from pzbench.common.outputs import (
    SignatureCheck,
    is_unrecognized_file,
    read_csv_header,
    read_prefix,
)
from pzbench.common.report.figures import CREATOR
from pzbench.common.report.markup import LATEX_PACKAGES

# How Matplotlib's files begin. A PDF that merely includes a pzbench figure contains `CREATOR` too.
_PNG, _PDF, _SVG = b"\x89PNG", b"%PDF-1.4\n%\xac\xdc \xab\xba\n", b'<?xml version="1.0" encoding="u'
_PAGE_START, _PAGE_SIGNATURE = b"<!doctype html>", b"Made by pzbench, after Singal"
_ITEM_PATTERNS = "figures/*.png", "figures/*.pdf", "tables/*.csv", "tables/*.md", "tables/*.tex"


def is_pzbench_figure(path: Path) -> bool:
    prefix = read_prefix(path)
    is_png_or_svg = prefix.startswith((_PNG, _SVG)) and b"Matplotlib" in prefix
    return (is_png_or_svg or prefix.startswith(_PDF)) and CREATOR.encode() in path.read_bytes()


def is_pzbench_page(path: Path) -> bool:
    return (
        read_prefix(path).startswith(_PAGE_START) and _PAGE_SIGNATURE in path.read_bytes()[-1000:]
    )


def list_report_files(directory: Path) -> dict[Path, SignatureCheck]:
    """Return the files of the report in `directory`, each with its signature check."""
    page_path = directory / "report.html"
    if not page_path.is_file() or is_unrecognized_file(page_path, is_pzbench_page):
        return {}
    page = page_path.read_text("utf-8", "replace")
    checks: dict[Path, SignatureCheck] = {
        page_path: is_pzbench_page,
        directory / "report.md": partial(_is_report_file, page),
    }
    for path in (path for pattern in _ITEM_PATTERNS for path in directory.glob(pattern)):
        if item := page.partition(f'<figure id="{path.stem}">')[2].partition("</figure>")[0]:
            checks[path] = partial(_is_report_file, item)
    return checks


def _is_report_file(html: str, path: Path) -> bool:
    """Whether `path` was written together with `html`, its part of the signed page.

    CSV and Markdown have no metadata, so their signature is a header that the page repeats.
    """
    html = unescape(html)
    match path.suffix:
        case ".png":
            return f'base64,{b64encode(path.read_bytes()).decode()}"' in html
        case ".pdf":
            return "<img" in html and is_pzbench_figure(path)
        case ".tex":
            return "<table>" in html and read_prefix(path).startswith(LATEX_PACKAGES.encode())
        case ".csv":
            names = read_csv_header(path)
            cells = "".join(f'<th scope="col">{name}</th>' for name in names)
            return f"<tr>{cells}</tr>" in html or f'data-columns="{",".join(names)}"' in html
    heading, _, body = path.read_text("utf-8").partition("\n\n")
    heading = re.sub(r"\\([\W_])", r"\1", heading)  # Remove Markdown's escapes.
    html = html.replace("\n", "; ")  # A Markdown heading has no line breaks.
    if path.name != "report.md":
        is_table = "<table>" in html and body.startswith("|")
        return is_table and f"<figcaption>{heading}</figcaption>" in html
    is_report = heading.startswith("# ") and body.startswith("**")
    return is_report and f"<title>{heading[2:]}</title>" in html
