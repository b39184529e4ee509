"""Fits a table to a Struct of sections, key by key, so that one fault hides no other."""

import json
import re
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from moorage.toml.faults import Fault, FaultsError, KeyPath, dotted, nearest
from moorage.toml.text import Document
from moorage.units import printable

Root = TypeVar("Root", bound=msgspec.Struct)
# Reads a value of a type that msgspec does not know, or raises ValueError.
ReadValue = Callable[[type, object], object]

_BAD = object()
# For what people write in place of a choice, and that no spelling leads to.
_MEANT = {
    **dict.fromkeys(("on", "true", "yes", "enable", "enabled", "active"), "enforce"),
    **dict.fromkeys(("false", "no", "none", "disable", "disabled"), "off"),
    **dict.fromkeys(("dry-run", "dry_run", "dryrun", "monitor", "audit", "log"), "observe"),
}


def fit(document: Document, kind: type[Root], read_value: ReadValue, source: str) -> Root:
    fitter = _Fitter(document, kind, read_value)
    fitted = fitter.table(document.table, kind, ())
    if fitter.faults:
        raise FaultsError(source, fitter.faults)
    return typing.cast(Root, fitted)


class _Fitter:
    def __init__(self, document: Document, root: type[Root], read_value: ReadValue) -> None:
        self._document, self._read_value = document, read_value
        self._keys = list(_all_keys(root))
        self.faults = list(document.faults)
        # Keys that are wrong, or were meant: that they are also missing is not worth saying.
        self._excused: set[KeyPath] = set()

    def table(self, table: dict[str, Any], kind: type[Root], path: KeyPath) -> object:
        fields = {field.name: field for field in msgspec.structs.fields(kind)}
        values = {}
        for key, value in table.items():
            meant = key if key in fields else self._unknown(key, value, list(fields), path)
            if meant is None:
                continue
            fitted = self._value(value, fields[meant].type, (*path, key))
            if fitted is _BAD or meant != key:
                self._excused.add((*path, meant))
            else:
                values[key] = fitted
        missing = [name for name, field in fields.items() if field.required and name not in values]
        for name in missing:
            if (*path, name) not in self._excused:
                self._add(path, f"missing key {name}")
        built = self._build(kind, dict.fromkeys(missing) | values, path)
        return _BAD if missing else built

    def _build(self, kind: type[Root], values: dict[str, object], path: KeyPath) -> object:
        """A section's own checks raise ValueError, starting with the key at fault if one is."""
        while True:
            try:
                return kind(**values)
            except ValueError as error:
                message = str(error)
            words = re.findall(r"[\w.]+", message)
            if any((*path, *word.split(".")) in self._excused for word in words):
                return _BAD
            key = tuple(words[0].split("."))
            if key[0] not in kind.__struct_fields__:
                self._add(path, message)
                return _BAD
            self._add((*path, *key), message.removeprefix(words[0]).strip())
            self._excused.add((*path, *key))
            if any(each.required for each in msgspec.structs.fields(kind) if each.name == key[0]):
                return _BAD
            values.pop(key[0], None)

    def _value(self, value: object, kind: Any, path: KeyPath) -> object:
        section, repeats = _section(kind)
        if section is None:
            return self._leaf(value, kind, path)
        name = printable(str(path[-1]))
        header = f"[[{name}]]" if repeats else f"[{name}]"
        tables: list[Any] = value if isinstance(value, list) else [value]
        if not all(isinstance(table, dict) for table in tables):
            self._add(path, f"must be a section; write {header} on a line, and its keys below")
            return _BAD
        is_list = isinstance(value, list)
        if is_list != repeats:
            why = "since there may be several" if repeats else "since there is only one"
            self._add(path, f"write {header}, {why}", header)
        fitted = tuple(
            self.table(table, section, (*path, index) if is_list else path)
            for index, table in enumerate(tables)
        )
        if is_list != repeats or _BAD in fitted:
            return _BAD
        return fitted if repeats else fitted[0]

    def _leaf(self, value: object, kind: Any, path: KeyPath) -> object:
        wanted = inspect.type_info(kind)
        if isinstance(wanted, inspect.UnionType):
            wanted = wanted.types[0]
        try:
            if isinstance(wanted, inspect.CustomType):
                return self._read_value(wanted.cls, value)
            item = getattr(wanted, "item_type", None)
            if isinstance(item, inspect.CustomType) and isinstance(value, list):
                return tuple(self._read_value(item.cls, each) for each in value)
            return msgspec.convert(value, kind)
        except msgspec.ValidationError:
            meant = _meant(value, wanted)
            hint = f"; did you mean {meant}?" if meant else ""
            self._add(path, f"must be {_described(wanted, kind)}, not {_shown(value)}{hint}", meant)
        except ValueError as error:
            self._add(path, str(error))
        return _BAD

    def _unknown(self, key: str, value: object, valid: list[str], path: KeyPath) -> str | None:
        """Returns the key of this table that was meant, if one was."""
        is_section = not path and (
            isinstance(value, dict)
            or (isinstance(value, list) and any(isinstance(item, dict) for item in value))
        )
        here, at = nearest(key, valid), (*path, key)
        known = None if is_section else nearest(key, (name for _, name in self._keys), cutoff=0.85)
        if known and not (path and nearest(key, valid, cutoff=0.85)):
            homes = [home for home, name in self._keys if name == known]
            message = f"unknown key here; {known} belongs in {' or '.join(homes)}"
            self._add(at, message, f"{homes[0].strip('[]')}.{known}")
            return None
        what = "section" if is_section else "key"
        if here:
            meant = ".".join([*(part for part in path if isinstance(part, str)), here])
            self._add(at, f"unknown {what}; did you mean {here}?", meant)
            return here if path or is_section else None
        # One of another name may still be known by its keys.
        owners = [home for home, name in self._keys if isinstance(value, dict) and name in value]
        if is_section and len(set(owners)) == 1:
            self._add(at, f"unknown section; did you mean {owners[0]}?", owners[0].strip("[]"))
        else:
            self._add(at, f"unknown {what}; choose from {', '.join(valid)}")
        return None

    def _add(self, path: KeyPath, message: str, meant: str | None = None) -> None:
        key = printable(dotted(path)) or None
        self.faults.append(Fault(self._document.line_of(path), key, message, meant))


def _section(kind: Any) -> tuple[Any, bool]:
    """The Struct that a field holds, if any, and whether it holds several."""
    repeats = typing.get_origin(kind) is tuple
    inner = typing.get_args(kind)[0] if repeats else kind
    return inner if isinstance(inner, msgspec.StructMeta) else None, repeats


def _all_keys(root: type[Root]) -> Iterator[tuple[str, str]]:
    """Each with its section's header."""
    for field in msgspec.structs.fields(root):
        section, repeats = _section(field.type)
        for name in section.__struct_fields__:
            yield f"[[{field.name}]]" if repeats else f"[{field.name}]", name


def _described(wanted: inspect.Type, kind: Any) -> str:
    match wanted:
        case inspect.LiteralType():
            choices = typing.get_args(kind)
            return f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"
        case inspect.IntType(ge=least, le=most) | inspect.FloatType(ge=least, le=most):
            noun = "a whole number" if isinstance(wanted, inspect.IntType) else "a number"
            if least is None:
                return noun
            return f"{noun} from {least:,g}" + (" up" if most is None else f" to {most:,.0f}")
        case inspect.BoolType():
            return "true or false"
        case inspect.VarTupleType():
            return "a list of names in quotes"
    return "text in quotes"


def _meant(value: object, wanted: inspect.Type) -> str | None:
    word = str(value).strip().lower()
    match wanted:
        case inspect.LiteralType(values=values):
            choices = list(map(str, values))
            choice = _MEANT[word] if _MEANT.get(word) in choices else nearest(word, choices)
            return choice and _shown(choice)
        case inspect.BoolType():
            mode = {"1": "enforce", "0": "off", "off": "off"}.get(word) or _MEANT.get(word, "")
            return {"enforce": "true", "off": "false"}.get(mode)
        case inspect.VarTupleType() if isinstance(value, str | list):
            items = re.findall(r"[^\s,]+", value) if isinstance(value, str) else value
            return _shown(list(map(str, items)))
        case inspect.IntType() | inspect.FloatType() if isinstance(value, str):
            return word if re.fullmatch(r"\d+(\.\d+)?", word) else None
    return None


def _shown(value: object) -> str:
    return printable(json.dumps(value, ensure_ascii=False, default=str), 80)
