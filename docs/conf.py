"""Sphinx's settings for `make docs`."""

import neuraltypes

project = "neuraltypes"
release = neuraltypes.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
myst_heading_anchors = 3

default_role = "code"  # Docstrings quote names in single backticks, as the pages do.
autodoc_typehints = "none"  # The arguments are described in words.
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
