"""Builds the manual as a site: sphinx-build -W -c docs . build/site"""

project = "cubinet"
extensions = ["myst_parser", "autoapi.extension", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
myst_heading_anchors = 3
default_role = "literal"
autoapi_dirs = ["python/cubinet"]
autoapi_generate_api_docs = False
