"""A MkDocs hook that adds a page for each repository file that the manual links to.

A link such as `../ocd/model.py` then works both in the repository and in the built site.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
REPOSITORY_LINK = re.compile(r"\]\(\.\./([^)#]+)")


def get_page_uri(path: str) -> str:
    """Returns the URI in the site of `path`, which is relative to the repository root."""
    return f"repository/{path.removesuffix('.md')}.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the files that top-level pages link to. Source files become code blocks."""
    pages = Path(config.docs_dir).glob("*.md")
    paths = {path for page in pages for path in REPOSITORY_LINK.findall(page.read_text("utf-8"))}
    for path in sorted(paths):
        source = ROOT / path
        content = source.read_text("utf-8")
        if source.suffix != ".md":
            content = f"# `{path}`\n\n````{source.suffix[1:]}\n{content}````\n"
        files.append(File.generated(config, get_page_uri(path), content=content))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Redirects a top-level page's repository links to the pages that `on_files` added."""
    if "/" in page.file.src_uri:
        return markdown
    return REPOSITORY_LINK.sub(lambda match: f"]({get_page_uri(match[1])}", markdown)
