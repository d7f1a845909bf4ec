"""What a sweep is asked to do. It holds what its files said, so that it can be run again without them."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ...checkpoints.folder import find_model, read_config, read_json
from ...server.chat.prompts import Prompter
from ...server.engine.options import FLAGS, PRECISIONS, Options, flag
from ..accuracy.data import read_examples

log = logging.getLogger(__name__)

Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1)]
NotEmpty = msgspec.Meta(min_length=1)

NONE = "none"  # in a list of files, the case without one
MOST_TOKENS = 2**18  # of a text
KEPT_GROUPS = ("weights", "engine", "drafts")  # of the options. Where the hosts meet is no part of a study


@dataclass(frozen=True)
class Grid:
    """As the command line gives it."""

    skew: Annotated[list[float], NotEmpty]
    context: Annotated[list[Count], NotEmpty]
    batch: Annotated[list[Count], NotEmpty]
    steps: Count
    repeats: Count
    trace: bool


@dataclass(frozen=True)
class Study:
    model: str
    config: Json | None  # if the model is a config alone
    options: Json  # that all rows share
    variants: dict[str, Annotated[Json, NotEmpty]]  # for each other option, its values by their names
    sources: dict[str, str]  # of the user's own strategies. They are never run from here
    grid: Grid
    data: str | None
    tokens: list[int]  # of that file

    def options_on(self, hosts: Options) -> Options:
        return dataclasses.replace(hosts, **self.options)


def new_study(model: str, options: Options, variants: dict[str, list[str]], grid: Grid, data: Path | None) -> Study:
    values = {name: _values(name, texts) for name, texts in variants.items()}
    kept = (name for name, declared in FLAGS.items() if declared.group in KEPT_GROUPS and name not in variants)
    folder = find_model(model, options.revision, may_be_config=options.random_weights)
    read_config(folder, options.layers)  # its faults are told of the user's file, not of a copy
    config, tokens = read_json(folder) if folder.is_file() else None, _tokens(data, folder, options, grid)
    return Study(
        model,
        config,
        {name: getattr(options, name) for name in kept},
        values,
        _sources(values),
        grid,
        data and str(data),
        tokens,
    )


def read_study(path: Path, model: str, words: list[str], out: Path) -> tuple[Study, Json]:
    """From a sweep.json or its folder, with the setup that it had. A `model` among the words replaces its own."""
    of_hosts = (each for name, own in FLAGS.items() if own.group == "cluster" for each in (flag(name), *own.aliases))
    given = {word.partition("=")[0] for word in words if word.startswith("-")}
    if ignored := given - {"--rerun", "--out", *of_hosts}:
        raise ValueError(f"{min(ignored)} does nothing with --rerun, which takes all but the hosts from its file")
    path = path / "sweep.json" if path.is_dir() else path
    if "study" not in (saved := read_json(path)):
        raise ValueError(f'{path} has no "study": it is not a sweep.json, or is from an older release')
    if saved.get("finished") and path.resolve() == (out / "sweep.json").resolve():
        raise ValueError(f"running it again would overwrite {path}; give another --out")
    try:
        study, setup = msgspec.convert(saved["study"], Study), msgspec.convert(saved.get("setup", {}), Json)
        names = [*study.options, *study.variants]
        if odd := [name for name in names if name not in FLAGS or FLAGS[name].group not in KEPT_GROUPS]:
            raise ValueError(f"{odd[0]!r} is not an option of a sweep")
        if missing := {"mesh", "dispatch", *PRECISIONS} - study.variants.keys():
            raise ValueError(f"the variants lack {min(missing)!r}")
        study.options_on(Options())
        sources = _sources(study.variants)
        if changed := [name for name in sources | study.sources if sources.get(name) != study.sources.get(name)]:
            raise ValueError(f'{changed[0]} is absent, or is not as it was. Its text is under "sources" there')
    except (ValueError, TypeError, AttributeError) as error:  # msgspec's are the first kind
        raise ValueError(f"{path}: {error}") from error
    return dataclasses.replace(study, model=model, config=None) if model in words[1:] else study, setup


def _values(name: str, texts: list[str]) -> Json:
    declared, values = FLAGS[name], {}
    for text in texts or [NONE]:
        given: Json = {} if text == NONE else {name: int(text) if declared.kind is int and text.isdecimal() else text}
        value = getattr(Options(**given), name)
        values[value if isinstance(value, str) else text] = value
    return values


def _sources(variants: dict[str, Json]) -> dict[str, str]:
    paths = {name: Path(name).expanduser() for name in variants["dispatch"].values() if name.endswith(".py")}
    return {name: path.read_text(errors="replace") for name, path in paths.items() if path.is_file()}


def _tokens(data: Path | None, folder: Path, options: Options, grid: Grid) -> list[int]:
    if not data:
        return []
    wanted, tokens = min(max(grid.batch) * max(grid.context), MOST_TOKENS), []
    prompter = Prompter(folder, may_lack_tokenizer=options.random_weights)
    for example in read_examples(data, prompter, MOST_TOKENS, limit=wanted):
        tokens += [*example.passage.given, *example.passage.scored]
    if len(tokens) < wanted:
        log.warning("%s has %d tokens, and the largest batch takes %d: prompts will overlap", data, len(tokens), wanted)
    return tokens[:wanted]
