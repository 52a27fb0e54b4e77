"""Build with: sphinx-build -W docs docs/_build"""

project = "scimpute-tools"
copyright = "the scimpute-tools developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "sphinx_book_theme"
exclude_patterns = ["_build", "tables"]
default_role = "literal"
myst_heading_anchors = 3
autodoc_typehints = "none"
napoleon_custom_sections = [("Returns", "notes_style")]  # prose about the slots that are written, not a type
