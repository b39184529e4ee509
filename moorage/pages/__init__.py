"""Reports as one HTML page that needs no script, no network and no other file."""

from importlib import metadata, resources
from xml.etree.ElementTree import Element, tostring

from moorage.pages.markup import Child, tag

_NO_FETCHING = "default-src 'none'; style-src 'unsafe-inline'"


def document(title: str, command: str, package: str, *parts: Child) -> str:
    """`package` has a `report.css`, with what this kind of page adds to the common style."""
    sheets = resources.files(__name__) / "page.css", resources.files(package) / "report.css"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_NO_FETCHING),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Moorage: {title}"),
        tag("style", *(sheet.read_text("utf-8") for sheet in sheets)),
    )
    version = metadata.version("moorage")
    footer = tag("footer", f"Made by Moorage {version}, with ", tag("code", command), ".")
    html = tag("html", head, tag("body", tag("main", *parts, footer)), lang="en")
    return f"<!doctype html>\n{tostring(html, 'unicode', method='html')}\n"


def section(title: str, *children: Child) -> Element:
    return tag("section", tag("h2", title), *children)


def card(what: str, figure: str, beside: str) -> Element:
    """One figure of a `dl.cards`."""
    return tag("div", tag("dt", what), tag("dd", figure), tag("dd.beside", beside))
