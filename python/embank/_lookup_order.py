"""Refuses a lookup that activation checkpointing repeats, where the order of the lookups would change its result.

Reentrant checkpointing first runs a lookup without gradients, which counts no ids. It counts them when the backward
repeats the lookup, and so after all the lookups that followed. And any repeat reads the table as it is by then.

A lookup's place in the program is a tuple of the numbers that autograd gives to its nodes, in the order of their
making. Outside a backward() it is the lookup's own node. In one it begins with the running node of each nested
backward(), which belongs to the checkpoint that is being repeated.
"""

import threading
from collections.abc import Set
from typing import NamedTuple

from ._passes import Pass
from ._private import next_node_number
from ._tables import Tables
from .errors import EmbankError

Place = tuple[int, ...]


class _Count(NamedTuple):
    """A lookup that counted its ids."""

    place: Place
    backward: int | None  # the number of the pass in which it ran


class LookupOrder:
    """Hold the engine's lock."""

    def __init__(self, tables: Tables) -> None:
        policies = {table: tables.config["tables"][table]["keys"] for table in tables.keyed}
        self._admit_late = {table for table, keys in policies.items() if keys.get("admit_after", 1) > 1}
        self._read_zeros = {table for table, keys in policies.items() if keys.get("unseen") == "zeros"}
        self._evict = {table for table, keys in policies.items() if keys.get("evict") in ("lru", "lfu")}
        self.matters = bool(self._admit_late or self._read_zeros or self._evict)
        self._names = tables.names
        self._thread: int | None = None
        self._latest: dict[int, _Count] = {}  # by table

    def note(self, counted: Set[int], this_pass: Pass | None) -> None:
        """After every lookup. `this_pass` is that of the backward() in which it ran, if any."""
        if this_pass is None and self._thread != threading.get_ident():  # the numbers of two threads do not compare
            self._thread, self._latest = threading.get_ident(), {}
        if counted:
            outer, number = ((), None) if this_pass is None else (this_pass.running_nodes(), this_pass.number)
            self._latest.update(dict.fromkeys(counted, _Count((*outer, next_node_number() - 1), number)))

    def check_late_count(self, counted: Set[int], this_pass: Pass) -> None:
        """Before a lookup that counts its ids during a backward()."""
        here = (*this_pass.running_nodes(), next_node_number() - 1)
        for table in (self._admit_late | self._read_zeros) & counted & self._latest.keys():
            place, backward = self._latest[table]
            if here < place or (here[0] == place[0] and backward != this_pass.number):
                raise EmbankError(
                    f"reentrant activation checkpointing counts the ids of table {self._names[table]!r} in backward(), "
                    "here after those of a later lookup or for a second time, which changes the result under "
                    'admit_after or unseen="zeros": pass use_reentrant=False, or move the lookups out of the checkpoint'
                )

    def check_repeat(self, read: Set[int], training: bool, reentrant: bool, this_pass: Pass) -> None:
        """Before a repeat that counts nothing. A first lookup that trained has kept its rows from eviction."""
        nodes = this_pass.running_nodes()
        if training:
            exposed = self._read_zeros & self._admit_late & read
        else:
            exposed = (self._read_zeros if reentrant else self._read_zeros | self._evict) & read
        earlier = this_pass.exposed.setdefault(nodes, set())  # by this checkpoint's lookups so far
        followed = {table for table in exposed & self._latest.keys() if nodes < self._latest[table].place[: len(nodes)]}
        if changed := followed | (earlier & read if training else set()):
            raise EmbankError(
                f"activation checkpointing repeats a lookup of table {self._names[min(changed)]!r} after a later one "
                "has admitted or evicted ids, so it could read other rows than it did at first: move the lookups out "
                "of the checkpoint, or make them one"
            )
        earlier |= exposed
