"""Sphinx's configuration. With --fail-on-warning, an undocumented public name fails the build."""

from sphinx.util import logging

project = "sharding-harness"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "undoc-members": True, "imported-members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"


def require_a_docstring(app, kind, name, value, options, lines):
    text = "".join(lines).strip()
    is_generated = text.startswith(f"{name.rpartition('.')[2]}(")  # as a dataclass's is
    if not text or is_generated:
        logging.getLogger(__name__).warning("the public %s %s has no docstring", kind, name)


def setup(app):
    # Early, so that the types which autodoc adds do not count as text.
    app.connect("autodoc-process-docstring", require_a_docstring, priority=0)
