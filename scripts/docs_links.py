"""A MkDocs hook that makes the manual's links to files outside `docs/` work on the site too.

A page links to `../examples/sweep.py`, which is right in the repository. On the site, that file becomes the
page `repository/examples/sweep.py.md`, and the link is pointed there. A link to a file that does not exist is
left alone, so that the strict build reports it.
"""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LINK_TARGET = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")
_SOURCES: dict[str, str] = {}  # For each page that this hook adds, the file that it shows.


def _resolve(source: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _site_path(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path.removesuffix('.md')}.md"


def on_files(files: Files, config: Any) -> Files:
    """Adds a page for every file outside `docs/` that can be reached by links."""
    _SOURCES.clear()
    unread = [f"docs/{file.src_uri}" for file in files.documentation_pages()]
    while unread:
        source = unread.pop()
        for link in LINK_TARGET.findall((ROOT / source).read_text()):
            path = _resolve(source, link)
            if path.startswith("docs/") or _site_path(path) in _SOURCES or not (ROOT / path).is_file():
                continue
            text = (ROOT / path).read_text()
            if path.endswith(".md"):
                unread.append(path)
            else:
                text = f"# `{path}`\n\n````{Path(path).suffix[1:]}\n{text}````\n"
            _SOURCES[_site_path(path)] = path
            files.append(File.generated(config, _site_path(path), content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Points each link at its target's place on the site."""
    here = page.file.src_uri
    source = _SOURCES.get(here, f"docs/{here}")

    def on_site(link: re.Match[str]) -> str:
        path = _resolve(source, link[0])
        if not (ROOT / path).is_file():
            return link[0]
        return posixpath.relpath(_site_path(path), posixpath.dirname(here) or ".")

    return LINK_TARGET.sub(on_site, markdown) if source.endswith(".md") else markdown
