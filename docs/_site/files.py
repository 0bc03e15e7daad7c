"""A MkDocs hook that lays the site out as the repository is, so that one link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
PAGES = ("README.md", "CHANGELOG.md", "docs/**/*.md", "notebooks/*.ipynb")
ASSETS = ("docs/images/*", "docs/_site/*.css", "examples/*.py")


@event_priority(100)  # before the plugin that renders the notebooks
def on_files(files: Files, config: MkDocsConfig) -> Files:
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT) for glob in PAGES + ASSETS for path in sorted(ROOT.glob(glob))]
    ours = [File(str(path), str(ROOT), config.site_dir, use_directory_urls=False) for path in paths]
    return Files([*theme, *ours])
