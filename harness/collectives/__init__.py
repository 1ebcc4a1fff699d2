"""Recording every collective, and explaining mismatches, deadlocks and wrong results.

In a rank: ``intercept`` with ``arguments``, ``hazards``, ``tracker``, ``works``, ``evidence``,
``recording``, ``doubts``, ``timeouts`` and ``nccl``.
In the driver: ``monitor`` with ``deadlocks``, ``reports`` and ``verification``.
Both share ``calls`` and ``ledger``, which need no torch.
"""
