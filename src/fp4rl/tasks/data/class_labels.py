"""The `datasets` library stores a class label as an index, and keeps the classes' names in the set's features."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fp4rl.errors import UsageError


def stored_features(metadata: Mapping[bytes, bytes] | None) -> dict[str, Any]:
    """Those that `datasets` wrote into an Arrow schema's metadata. Other writers leave none."""
    stored = json.loads((metadata or {}).get(b"huggingface", b"{}"))
    return dict(stored.get("info", {}).get("features") or {})


def _class_name(index: int, names: list[str]) -> str | None:
    # Sets mark a row without a label with -1.
    if index < 0:
        return None
    if index >= len(names):
        raise UsageError(f"it has the class {index}, but its set names only {len(names)}")
    return names[index]


def _named(value: Any, feature: Any) -> Any:
    if isinstance(feature, list):
        feature = {"feature": feature[0], "_type": "List"}
    if not isinstance(feature, dict):
        return value
    kind = feature.get("_type")
    if kind == "ClassLabel" and isinstance(value, int):
        return _class_name(value, feature["names"])
    if kind in ("List", "LargeList", "Sequence"):
        return _named(value, feature["feature"])
    if isinstance(value, list):
        return [_named(entry, feature) for entry in value]
    if isinstance(value, dict):
        return {key: _named(entry, feature.get(key)) for key, entry in value.items()}
    return value


def with_class_names(
    rows: Iterable[Any], features: Mapping[str, Any], source: object
) -> Iterator[tuple[int, Any]]:
    """The rows, numbered from 1, with each class's name for its index. `features` are in their JSON form."""
    labelled = {name: feature for name, feature in features.items() if '"ClassLabel"' in json.dumps(feature)}
    for number, row in enumerate(rows, 1):
        try:
            yield number, _named(row, labelled) if labelled else row
        except UsageError as error:
            raise UsageError(
                f"{source}, row {number}: {error}. Fix the row, or the set's features."
            ) from None


def dataset_rows(rows: Iterable[Any], source: object) -> Iterator[tuple[int, Any]]:
    """Of a datasets.Dataset, or of a list of rows, which has no features."""
    features = getattr(rows, "features", None)
    return with_class_names(rows, features.to_dict() if features else {}, source)
