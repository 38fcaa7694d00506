"""Checks a JSON schema, from a recipe or from a row, and makes a validator of it."""

from typing import Any

from finetune.errors import UserError, brief


def schema_validator(schema: Any) -> Any:
    """Return jsonschema's validator for the draft that a schema names, or raise a `UserError` that says what is wrong.

    The validator's registry is empty, so that a `$ref` is never fetched from the network.
    """
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        raise UserError(f'{brief(schema)} is not a JSON schema. Give a mapping, such as {{"type": "object"}}.')
    draft = validator_for(schema, default=Draft202012Validator)
    try:
        draft.check_schema(schema)
    except SchemaError as error:
        raise UserError(f"the JSON schema is wrong at {error.json_path}: {error.message}. Correct it.") from error
    registry: Registry = Registry()
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references(root, registry.resolver_with_root(root))
    return draft(schema, registry=registry)


def _check_references(resource: Any, resolver: Any) -> None:
    """Refuse a `$ref` that leads nowhere. jsonschema itself notices one only when some reply reaches it."""
    from referencing.exceptions import Unresolvable

    if isinstance(resource.contents, dict) and isinstance(reference := resource.contents.get("$ref"), str):
        try:
            resolver.lookup(reference)
        except Unresolvable as error:
            problem = f"the JSON schema refers to {brief(reference)}, which is not a part of it."
            raise UserError(f"{problem} Put that definition under $defs.") from error
    for part in resource.subresources():
        _check_references(part, resolver.in_subresource(part))
