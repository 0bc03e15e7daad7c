"""MkDocs hooks for the links that it leaves alone: those in notebooks and in raw HTML."""

import logging
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.pages import Page

log = logging.getLogger("mkdocs.hooks.links")

TO_A_SOURCE = re.compile(r'(href="[^":#]+)\.(?:md|ipynb)(?=["#])')
RELATIVE = re.compile(r'<(?:a|img) [^>]*?(?:href|src)="([^":#/][^":#]*)["#]')


def on_page_content(html: str, page: Page, **_: Any) -> str:
    return TO_A_SOURCE.sub(r"\1.html", html) if page.file.src_uri.endswith(".ipynb") else html


def on_post_build(config: MkDocsConfig) -> None:
    """A warning fails the build, which is strict."""
    for page in Path(config.site_dir).rglob("*.html"):
        for target in sorted(set(RELATIVE.findall(page.read_text(encoding="utf-8")))):
            if not (page.parent / unquote(target)).exists():
                log.warning("%s links to %s, which is not in the site.", page.name, target)
