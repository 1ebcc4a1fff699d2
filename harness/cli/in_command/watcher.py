"""Listening to the processes under the command, and keeping what they have to report."""

import selectors
import socket
import time
from collections.abc import Collection

from harness._util.fault_plans import PlannedFault
from harness.cli import messages
from harness.cli.in_command import output, stuck, unreached
from harness.cli.in_command.clients import Client
from harness.cli.in_command.jobs import Job
from harness.cli.in_command.standstill import Standstill
from harness.cli.settings import Settings
from harness.collectives.messages import Injecting
from harness.tracing.records import Fault, now

_TICK = 0.02
_NOTICE_SECONDS = 30.0


class Watcher:
    """Takes the processes' messages and checks their jobs, during one run of harness-sim."""

    def __init__(self, settings: Settings, wake_up: socket.socket) -> None:
        """Listen on the run's socket.

        ``wake_up`` becomes readable when the caller has something else to attend to.
        """
        self.clients: list[Client] = []
        self.job_faults: list[tuple[int, Exception]] = []  # with the job's number, already shown
        self.marks: list[Fault] = []  # the same, for a trace
        self.jobs_started = 0
        self.injected: set[PlannedFault] = set()
        self._settings = settings
        self._warnings: set[str] = set()
        self._jobs: list[Job] = []
        self._job_of: dict[Client, Job] = {}
        self._next_check = 0.0
        self._standstill = Standstill()
        self._progress: object = None
        self._noticed: object = None  # the progress at which a standstill was last shown
        self._unreached = unreached.UnreachedProcesses()
        self._listener = socket.create_server(
            settings.socket_path, family=socket.AF_UNIX, backlog=1024
        )
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(wake_up, selectors.EVENT_READ)

    def step(self) -> None:
        """Wait a moment for messages, and look at the jobs."""
        self._pump(_TICK if self._jobs else unreached.SECONDS_BETWEEN_LOOKS)
        for command in self._unreached.look({each.pid for each in self._connected()}):
            self._warn(output.unreached_process(command))
        if time.monotonic() >= self._next_check:
            self._check_jobs()
            self._check_standstill()
            ticks = max(1, (self._settings.world_size or 0) / 256)  # a look reads each rank's page
            self._next_check = time.monotonic() + ticks * _TICK

    def close(self) -> None:
        """Take the last messages and close, once the command has ended.

        Ranks still in a job exit.
        """
        while self._pump(0):
            pass
        self._check_jobs()
        for job in self._jobs:
            job.close()
        for client in self.clients:
            client.connection.close()
        self._listener.close()
        self._selector.close()

    def _connected(self) -> list[Client]:
        return [key.data for key in self._selector.get_map().values() if key.data is not None]

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            output.say(f"warning: {text}")

    def _check_jobs(self) -> None:
        for job in list(self._jobs):
            was_over = not job.running
            job.check()
            if was_over:
                if len(job.members) < job.expected and job.has_made_calls:
                    self._warn(output.incomplete_job(job.members, job.size))
                self._jobs.remove(job)
                job.close()

    def _check_standstill(self) -> None:
        """Show, and later end, a hang that cannot be proved."""
        clock, timeout = self._standstill, self._settings.timeout
        progress = [job.progress for job in self._jobs]
        if progress != self._progress or not self._jobs:
            self._progress = progress
            clock.restart()
        clock.look()
        notice = min(_NOTICE_SECONDS, timeout / 2)
        if clock.seconds < (timeout if progress == self._noticed else notice):
            return
        threads = {job: job.find_threads() for job in self._jobs if job.running}
        if any(map(stuck.is_being_debugged, threads.values())):
            clock.restart()
        elif progress == self._noticed:
            for job, its in threads.items():
                job.time_out(its, timeout)
            clock.restart()
        else:
            for job, its in threads.items():
                output.say(f"job {job.number}: {job.describe_places(its, notice, timeout)}")
            self._noticed = progress
            clock.skip()

    def _pump(self, seconds: float) -> bool:
        """Handle the messages that come within ``seconds``, and return whether any did."""
        has_heard = False
        for key, _ in self._selector.select(seconds):
            if key.fileobj is self._listener:
                client = Client(self._listener.accept()[0])
                self.clients.append(client)
                self._selector.register(client.connection, selectors.EVENT_READ, client)
            elif key.data is not None:
                self._read(key.data)
            else:
                continue
            has_heard = True
        return has_heard

    def _read(self, client: Client) -> None:
        for message in client.read_messages():
            self._handle(client, message)
        if not client.is_connected:
            self._selector.unregister(client.connection)
            client.connection.close()
            if (job := self._job_of.pop(client, None)) and client.rank is not None:
                job.members[client.rank].close()

    def _handle(self, client: Client, message: object) -> None:
        match message:
            case messages.Hello(pid):
                client.pid = pid
            case messages.Faults(faults):
                client.faults = faults
            case messages.Unchecked(text):
                self._warn(text)
            case messages.Join():
                job = self._job_of[client] = self._job_for(message)
                job.admit(client, message.rank)
            case Injecting(fault):
                if is_first := fault not in self.injected:  # a job that is restarted is spared
                    self.injected.add(fault)
                    output.say(f"as --fault asks, {fault.describe()}.")
                client.answer(value=is_first)
            case messages.Overdue(notice):
                if (its := self._job_of.get(client)) in self._jobs and client.rank is not None:
                    assert its is not None
                    # After a fault on demand, what counts is whether the launcher recovers.
                    its.judge_overdue(
                        client.rank, notice, is_fault=not any(f.ends_rank for f in self.injected)
                    )
                else:
                    client.answer(value=True)
            case _ if (its := self._job_of.get(client)) in self._jobs:
                assert its is not None and client.rank is not None
                _handle_in_job(its, client.rank, message)

    def _job_for(self, join: messages.Join) -> Job:
        for job in self._jobs:
            if job.has_seat_for(join):
                return job
        self.jobs_started += 1
        job = Job(self.jobs_started, join, self._settings, self._report, self._has_unread_messages)
        self._jobs.append(job)
        return job

    def _report(self, job: Job, fault: Exception) -> str:
        self.job_faults.append((job.number, fault))
        self.marks.append(Fault(now(), type(fault).__name__, f"job {job.number}: {fault}"))
        return output.say(output.job_fault(job.number, job.test, fault))

    def _has_unread_messages(self, clients: Collection[Client]) -> bool:
        return any(key.data in clients for key, _ in self._selector.select(0))


def _handle_in_job(job: Job, rank: int, message: object) -> None:
    match message:
        case messages.Leave():
            job.note_leave(rank, message)
        case messages.LostPeer(entry):
            job.note_lost_peer(rank, entry)
        case messages.Mismatch(notice):
            job.note_mismatch(rank, notice)
        case messages.ReadyToEnd():
            job.members[rank].is_ready_to_end = True
        case _:
            job.hear(rank, message)
