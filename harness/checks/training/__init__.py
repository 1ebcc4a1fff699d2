"""Does a sharded model train like the unsharded one?

The ranks train the sharded model and copy its tensors at each step (``recording``, with
``model_state``). Rank 0 fetches those copies one at a time (``transfer``), repeats the step on the
unsharded model (``reference_run``) and compares (``comparison``, with ``tolerances``, ``scale`` and
``noise``). ``checking`` keeps the two in step, and gives the outcome to all ranks. After a
mismatch, ``hints`` and ``tracing`` look for its cause.
"""
