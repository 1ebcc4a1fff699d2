"""A message or a task of an unknown kind is an error."""

import pytest

import harness
from harness.driver import fleet
from harness.driver.listener import Listener
from harness.options import parse_options
from harness.protocol import RunTask, Task
from harness.spawn import Booking
from harness.wire import link, messages


class Unheard(messages.Notice):
    pass


class Unanswered(messages.Question[None]):
    pass


class Undone(Task):
    pass


@pytest.mark.parametrize(
    "send", [lambda: link.current().tell(Unheard()), lambda: link.current().ask(Unanswered())]
)
def test_the_driver_drops_no_message(send):
    with pytest.raises(harness.HarnessError, match="rank 0 sent a message that nothing here takes"):
        harness.run(lambda world: send(), world_size=1)


def test_a_rank_drops_no_task():
    booking = Booking(fleet.current(), parse_options(1, {}))
    crew = booking.ready_crew(Listener())
    with pytest.raises(harness.HarnessError, match=r"a task that it does not know.*Undone"):
        booking.run(RunTask(Undone()), Listener())
    assert not crew.is_ready()
    booking.release()
