"""Deals experts out so that every device has as many, and about as much load. Imports no JAX."""

import functools

import numpy as np


def balance(load: np.ndarray, devices: int, redundant: int = 0) -> list[list[int]]:
    """Each device's experts, from one layer's rows for each expert. An expert's copies share its rows equally."""
    slots = len(load) + redundant
    if slots % devices:
        advice = f"try --redundant-experts {redundant + -slots % devices}"
        raise ValueError(f"{devices} devices do not divide {len(load)} experts and {redundant} redundant; {advice}")
    if slots > devices * len(load):
        raise ValueError(f"{redundant} redundant experts are more than a copy of all {len(load)} on every device")
    copies = np.ones(len(load), int)
    for _ in range(redundant):
        copies[np.where(copies < devices, load / copies, -1).argmax()] += 1
    rows = load / copies
    order = np.argsort(-rows, kind="stable")
    held = order.repeat(copies[order]).reshape(-1, devices).T.copy()  # in turn, so no device has an expert twice
    while _swap(held, rows):
        pass
    return np.sort(held).tolist()


@functools.cache
def balance_evenly(experts: int, devices: int, redundant: int) -> tuple[int, ...]:
    """Each slot's expert, if nothing is known of the load. The first experts get the copies."""
    return tuple(each for own in balance(np.ones(experts), devices, redundant) for each in own)


def _swap(held: np.ndarray, rows: np.ndarray) -> bool:
    """Makes the swap that most relieves the busiest device, if there is one. `held` is [devices, slots]."""
    own = rows[held]
    totals = own.sum(axis=1)
    busiest = totals.argmax()
    moved = own[busiest][:, None, None] - own  # [its slot, the other device, that one's slot]
    relief = np.minimum(moved, (totals[busiest] - totals)[:, None] - moved)
    is_same = held[busiest][:, None, None] == held
    relief[is_same.any(axis=2, keepdims=True) | is_same.any(axis=0)] = 0
    slot, device, other = np.unravel_index(relief.argmax(), relief.shape)
    if relief.max() <= 1e-9 * totals[busiest]:
        return False
    held[busiest, slot], held[device, other] = held[device, other], held[busiest, slot]
    return True
