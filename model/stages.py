"""Where a pipeline cuts the layers. Only the residual stream crosses a cut, and each stage keeps its own cache."""

from itertools import pairwise

from .config import Config, LayerKind


def cut_layers(config: Config, stages: int) -> list[range]:
    """Runs of layers that are as even as the model allows."""
    places, layers = _places(config), len(config.layers)
    if len(places) < stages - 1:
        raise ValueError(f"pp is {stages}, but the model's {layers} layers make at most {1 + len(places)} stages")
    cuts = [0]
    for left in range(stages - 1, 0, -1):  # cuts, with this one
        possible = [place for place in places[: len(places) - left + 1] if place > cuts[-1]]
        even = cuts[-1] + (layers - cuts[-1]) / (left + 1)
        # The last stage also has the head and samples, so it gets the smaller half.
        cuts.append(min(possible, key=lambda place, even=even: (abs(place - even), -place)))
    return [range(*ends) for ends in pairwise([*cuts, layers])]


def _places(config: Config) -> list[int]:
    """Those between which there is every kind of cache that the model has, and across which no choice is reused."""

    def caches(layers: tuple[LayerKind, ...]) -> set[bool]:
        return {kind.is_recurrent for kind in layers}

    places, layers = [0], config.layers
    for place in range(1, len(layers)):
        before, after = layers[places[-1] : place], layers[place:]
        chooses = not config.indexer or next((kind.has_indexer for kind in after if not kind.is_recurrent), False)
        if chooses and caches(before) == caches(after) == caches(layers):
            places.append(place)
    return places[1:]
