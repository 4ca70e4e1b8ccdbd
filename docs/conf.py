"""Sphinx's configuration. The source directory is the repository, so relative links resolve."""

import pzbench

project = "pzbench"
release = pzbench.__version__
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "results/README.md", "results/*/README.md"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 4
default_role = "literal"  # docstrings put names in single backticks, as Markdown does
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # many are internal aliases
napoleon_use_ivar = True
