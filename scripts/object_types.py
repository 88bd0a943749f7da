"""Writes the table of the built-in kinds' Go types, from an apiserver's OpenAPI document.

kubectl get --raw /openapi/v2 | python scripts/object_types.py >src/admission/object_types.txt
"""

import json
import sys
import textwrap
from typing import Any

Schema = dict[str, Any]

HEADER = """\
# Written by scripts/object_types.py. Each struct comes after those that it uses: its name, @APIVERSION/KIND if it is a
# kind, and its fields as NAME:TYPE. [] before a type makes a list of it, and {} a map."""

# These decode themselves, which their schemas do not show.
SPECIAL = {
    "resource.Quantity": "quantity",
    "intstr.IntOrString": "int-or-string",
    "meta.v1.Time": "time",
    "meta.v1.MicroTime": "time",
}
SCALARS = {
    ("string", None): "string",
    ("string", "byte"): "bytes",
    ("boolean", None): "bool",
    ("integer", "int32"): "int32",
    ("integer", "int64"): "int64",
    ("number", "double"): "float",
}


def short_name(name: str) -> str:
    return ".".join(name.split(".")[-3:]).removeprefix("api.").removeprefix("util.")


class Table:
    def __init__(self, definitions: dict[str, Schema]) -> None:
        self.definitions = definitions
        self.lines: dict[str, str] = {}
        self.unfinished: set[str] = set()

    def type_of(self, schema: Schema) -> str:
        if "$ref" in schema:
            return self.add(schema["$ref"].removeprefix("#/definitions/"))
        if schema["type"] == "array":
            return "[]" + self.type_of(schema["items"])
        if schema["type"] == "object":
            return "{}" + self.type_of(schema["additionalProperties"])
        return SCALARS[schema["type"], schema.get("format")]

    def add(self, full_name: str) -> str:
        """Adds a definition and all that it uses, and returns the name of its type."""
        name, schema = short_name(full_name), self.definitions[full_name]
        if name in SPECIAL:
            return SPECIAL[name]
        # A type does not contain itself in the table, which bounds the depth of a check.
        if "properties" not in schema or name in self.unfinished:
            return "any"
        if name not in self.lines:
            self.unfinished.add(name)
            words = [name]
            for kind in kinds_of(schema):
                words.append("@" + "/".join(filter(None, [kind["group"], kind["version"], kind["kind"]])))
            words += [f"{field}:{self.type_of(inner)}" for field, inner in sorted(schema["properties"].items())]
            self.unfinished.remove(name)
            self.lines[name] = " ".join(words)
        return name


def kinds_of(schema: Schema) -> list[dict[str, str]]:
    """The kind that a definition is, if it is an object with metadata of its own."""
    is_object = schema.get("properties", {}).get("metadata", {}).get("$ref", "").endswith(".ObjectMeta")
    return schema.get("x-kubernetes-group-version-kind", []) if is_object else []


def main() -> None:
    table = Table(json.load(sys.stdin)["definitions"])
    for name, schema in sorted(table.definitions.items()):
        if kinds_of(schema):
            table.add(name)
    print(HEADER)
    for line in table.lines.values():
        print(textwrap.fill(line, 120, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False))


main()
