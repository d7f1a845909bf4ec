"""--config FILE: vLLM's YAML, whose keys are flags."""

import json
from pathlib import Path

import yaml

from ...sharding.files import read_bytes

MOST_BYTES = 2**20


def read_config_file(path: Path) -> list[tuple[str, list[str]]]:
    """Each key, with its values as they were typed: to YAML, `off` is false and `4.10` is 4.1."""
    try:
        return _items(yaml.SafeLoader(read_bytes(path, MOST_BYTES)))
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line} is not valid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not text in UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from error


def _items(loader: yaml.SafeLoader) -> list[tuple[str, list[str]]]:
    def text(node: yaml.Node) -> str:
        if isinstance(node, yaml.ScalarNode):
            return node.value
        return json.dumps(loader.construct_object(node, deep=True), default=str)

    if not isinstance(root := loader.get_single_node(), yaml.MappingNode):
        raise ValueError("it must give flags and their values, as in `tensor-parallel-size: 8`")
    loader.flatten_mapping(root)
    nodes = {text(key).lstrip("-"): node for key, node in root.value if not node.tag.endswith(":null")}
    items = {key: node.value if isinstance(node, yaml.SequenceNode) else [node] for key, node in nodes.items()}
    return [(key, [*map(text, values)]) for key, values in items.items() if values]
