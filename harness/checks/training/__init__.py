"""Does a sharded model train like the unsharded one?

The ranks train the sharded model and record its state (``recording``, with ``model_state``). Rank 0
then repeats each step on the unsharded model (``reference_run``) and compares (``comparison``).
``reporting`` gives the outcome to all ranks.
"""
