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


def _has_links(path: str) -> bool:
    return path.endswith(".md") or (ROOT / path).is_dir()


def _markdown(path: str) -> str:
    """A folder as a list of its files, a Markdown file as it is, and any other file as a block of code."""
    file = ROOT / path
    if file.is_dir():
        names = sorted(each.name for each in file.iterdir() if each.is_file())
        return f"# `{path}`\n\n" + "".join(f"- [`{name}`]({file.name}/{name})\n" for name in names)
    if file.suffix == ".md":
        return file.read_text()
    return f"# `{path}`\n\n````{file.suffix[1:]}\n{file.read_text()}````\n"


def on_files(files: Files, config: Any) -> Files:
    """Adds a page for every file outside `docs/` that can be reached by links."""
    _SOURCES.clear()
    unread = [(f"docs/{file.src_uri}", file.content_string) for file in files.documentation_pages()]
    while unread:
        source, linking_text = unread.pop()
        for link in LINK_TARGET.findall(linking_text):
            path = _resolve(source, link)
            if path.startswith("docs/") or _site_path(path) in _SOURCES or not (ROOT / path).exists():
                continue
            text = _markdown(path)
            unread.append((path, text if _has_links(path) else ""))
            _SOURCES[_site_path(path)] = path
            files.append(File.generated(config, _site_path(path), content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Points each link at its target's place on the site."""
    here = page.file.src_uri
    source = _SOURCES.get(here, f"docs/{here}")

    def on_site(link: re.Match[str]) -> str:
        path = _resolve(source, link[0])
        if not (ROOT / path).exists():
            return link[0]
        return posixpath.relpath(_site_path(path), posixpath.dirname(here) or ".")

    return LINK_TARGET.sub(on_site, markdown) if _has_links(source) else markdown
