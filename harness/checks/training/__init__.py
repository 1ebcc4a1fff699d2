"""Does a sharded model train like the unsharded one?

The ranks train and record what they hold (``recording``, with ``holdings``). Rank 0 then trains
the unsharded model along the same course (``replay``) and compares (``verdict``). ``judging``
joins the two.
"""
