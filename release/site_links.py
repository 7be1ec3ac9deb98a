"""An MkDocs hook: the files of the repository that the manual links to become part of the site."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

PROJECT = Path(__file__).parents[1]
FOLDERS = ("examples", "include", "python/millpond")
_OUTWARD = re.compile(rf"\]\(((?:\.\./)+)((?:{'|'.join(FOLDERS)})/[^)]*)\)")


def on_files(files: Files, config: Any) -> Files:
    pages = "".join(page.content_string for page in files.documentation_pages())
    for path in {path for _, path in _OUTWARD.findall(pages)}:
        files.append(File.generated(config, f"files/{path}.txt", abs_src_path=str(PROJECT / path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    folder = posixpath.dirname(page.file.src_uri) or "."
    return _OUTWARD.sub(
        lambda link: f"]({posixpath.relpath(f'files/{link[2]}.txt', folder)})", markdown
    )
