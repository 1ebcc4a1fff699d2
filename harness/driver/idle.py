"""The crews that wait, warm, for their next use. Any thread may take or close one."""

import threading
from collections.abc import Callable

from harness.driver.crew import Crew
from harness.options import WorldSpec


class IdleCrews:
    """The idle crews of one fleet, in the driver."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._crews: list[Crew] = []  # least recently used first

    def add(self, crew: Crew, most_ranks: int) -> None:
        """Keep a crew, and close older ones beyond ``most_ranks``.

        The newest stays whatever its size, or a run of big tests would never be warm.
        """

        def is_surplus(idle: Crew) -> bool:
            is_full = sum(each.spec.size for each in self._crews) > most_ranks
            return is_full and (idle is not crew or most_ranks == 0)

        with self._lock:
            self._crews.append(crew)
        self.close_each(is_surplus)

    def take(self, world: WorldSpec) -> Crew | None:
        with self._lock:
            crew = next((each for each in reversed(self._crews) if each.spec == world), None)
            if crew is not None:
                self._crews.remove(crew)
            return crew

    def take_all(self) -> list[Crew]:
        with self._lock:
            crews, self._crews = self._crews, []
            return crews

    def close_each(self, should_go: Callable[[Crew], bool]) -> None:
        while True:
            with self._lock:
                if (crew := next(filter(should_go, self._crews), None)) is None:
                    return
                self._crews.remove(crew)
            crew.close()
