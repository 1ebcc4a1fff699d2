"""``harness-sim``: any command, on a machine with simulated GPUs.

Somebody else's launcher starts the ranks, and we only watch. ``startup/`` gets us into each Python
process, ``in_process/`` runs there once torch is imported, and ``in_command/`` runs in the
``harness-sim`` process, which stands where the driver does under the marker. A *job* is the
processes of one default group, from ``init_process_group`` until each has destroyed it or exited.
"""
