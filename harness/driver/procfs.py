"""What Linux tells of a process or a thread, beyond what psutil reads."""


def stat_fields(folder: str) -> list[bytes]:
    """Read the fields of ``stat`` from the state on.

    The name before them may hold spaces and brackets.
    """
    with open(f"{folder}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2].split()
