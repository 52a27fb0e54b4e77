"""Build with: sphinx-build -W docs docs/_build"""

project = "scimpute-tools"
author = copyright = "the scimpute-tools developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "sphinx_book_theme"
html_title = project
html_static_path = ["_static"]
html_css_files = ["code.css"]
exclude_patterns = ["_build"]
default_role = "literal"
myst_heading_anchors = 3
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]  # GitHub renders the same fence
autodoc_typehints = "none"
napoleon_custom_sections = [("Returns", "notes_style")]  # prose about the slots that are written, not a type
