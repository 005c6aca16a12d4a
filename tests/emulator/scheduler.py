"""The partitions of one program, and the barriers between them.

Each partition is a thread, and one runs at a time. The most favoured runs as far ahead as the barriers let it, which is
what exposes a missing wait. Now and then the favour is drawn anew.
"""

import contextvars
import random
import threading
from collections import Counter
from dataclasses import dataclass, field

chance = random.Random(0)
_REDRAW = 0.02
_local = threading.local()


class ProtocolError(Exception):
    pass


class _Stopped(BaseException):
    """Unwinds the partitions that wait for one that has failed."""


def _always():
    return True


@dataclass(eq=False)
class Partition:
    program: "Program"
    warps: int
    may_go_on: object = _always
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    any_flag: bool = False  # a predicate that passes from one statement of PTX to the next
    # What it has started and not yet waited for
    products: list = field(default_factory=list)
    stores: list = field(default_factory=list)
    copies: list = field(default_factory=list)
    copy_groups: list = field(default_factory=list)


class Barrier:
    """An mbarrier. The copies that it counts land as late as they may: when someone waits for it."""

    def __init__(self, arrivals):
        self.arrivals = self.missing = arrivals
        self.bytes, self.phase, self.in_flight = 0, 0, []

    def count(self, arrivals=0, bytes_=0):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + bytes_
        if self.missing < 0:
            raise ProtocolError("too many arrivals at a barrier")
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.arrivals, self.phase ^ 1

    def has_left(self, phase):
        while self.in_flight:
            self.in_flight.pop(0)()
        return self.phase != phase


class Program:
    def __init__(self):
        self.barriers, self.pair_arrivals = {}, Counter()
        self.running, self.failure = [], None

    def _next(self):
        if chance.random() < _REDRAW:
            chance.shuffle(self.running)
        if self.failure is None:
            if ready := next((partition for partition in self.running if partition.may_go_on()), None):
                return ready
            self.failure = ProtocolError("deadlock")
        return self.running[0]

    def pause(self, partition, until=_always):
        partition.may_go_on = until
        if (following := self._next()) is not partition:
            following.turn.release()
            partition.turn.acquire()
        if self.failure is not None:
            raise _Stopped

    def _live(self, partition, body):
        _local.partition = partition
        partition.turn.acquire()
        try:
            body()
            if partition.products or partition.stores or partition.copies:
                raise ProtocolError("a partition ends with work in flight")
        except _Stopped:
            pass
        except Exception as error:
            self.failure = self.failure or error
        self.running.remove(partition)
        if self.running:
            self._next().turn.release()

    def run(self, bodies, warps):
        self.running = [Partition(self, count) for count in warps]
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(self._live, partition, body), daemon=True)
            for partition, body in zip(self.running, bodies, strict=True)
        ]
        for thread in threads:
            thread.start()
        chance.shuffle(self.running)
        self.running[0].turn.release()
        for thread in threads:
            thread.join()
        if self.failure is not None:
            raise self.failure
        if any(barrier.in_flight for barrier in self.barriers.values()):
            raise ProtocolError("a program ends with loads in flight")


def start_program():
    _local.partition = Partition(Program(), 4)


def current():
    return _local.partition


def pause(until=_always):
    current().program.pause(current(), until)


def pair_barrier(index, waits):
    """A hardware barrier that opens at every second arrival."""
    arrivals = current().program.pair_arrivals
    opens_at = arrivals[index] // 2 * 2 + 2
    arrivals[index] += 1
    pause(lambda: not waits or arrivals[index] >= opens_at)
