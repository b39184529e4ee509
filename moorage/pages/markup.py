"""Builds the page as a tree, so that no text can ever become markup."""

from xml.etree.ElementTree import Element

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """`tag("p.note", ...)` has the class `note`, and `stroke_width=` is `stroke-width`."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        element.set(
            key.replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else str(value)
        )
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def table(kind: str, heads: list[Child], rows: list[Element]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", each, scope="col") for each in heads)))
    return tag("div.scrolls", tag(f"table.{kind}", head, tag("tbody", *rows)))


def legend(**meanings: str) -> Element:
    return tag(
        "p.legend", *(tag("span", tag(f"i.{kind}"), text) for kind, text in meanings.items())
    )
