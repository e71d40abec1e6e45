"""Shares one GPU: jobs run side by side while their memory fits, and alone while they are timed."""

import threading
from collections import deque
from dataclasses import dataclass


@dataclass(eq=False)
class Reservation:
    memory_gb: float
    state: str = "new"  # then "running", and for a timed job "waiting" and "exclusive"


class GpuScheduler:
    def __init__(self, memory_gb: float) -> None:
        self.memory_gb = memory_gb
        self.condition = threading.Condition()
        self.queue: deque[Reservation] = deque()
        self.admitted: list[Reservation] = []

    def has_state(self, *states: str) -> bool:
        return any(reservation.state in states for reservation in self.admitted)

    def can_admit(self, reservation: Reservation) -> bool:
        if self.queue[0] is not reservation or self.has_state("waiting", "exclusive"):
            return False
        required_gb = sum(other.memory_gb for other in [*self.admitted, reservation])
        return not self.admitted or required_gb <= self.memory_gb

    def acquire_memory(self, reservation: Reservation) -> None:
        """Wait, in order of arrival, until the memory is free and no job waits to be timed."""
        with self.condition:
            self.queue.append(reservation)
            self.condition.wait_for(lambda: self.can_admit(reservation))
            self.admitted.append(self.queue.popleft())
            reservation.state = "running"
            self.condition.notify_all()

    def acquire_exclusive_use(self, reservation: Reservation) -> None:
        """Wait until every other admitted job has ended, or waits here too."""
        with self.condition:
            reservation.state = "waiting"
            self.condition.notify_all()
            self.condition.wait_for(lambda: not self.has_state("running", "exclusive"))
            reservation.state = "exclusive"

    def release(self, reservation: Reservation) -> None:
        with self.condition:
            if reservation in self.admitted:
                self.admitted.remove(reservation)
            self.condition.notify_all()
