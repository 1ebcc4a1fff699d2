"""Finding what a GPU could run in the wrong order. Every op still runs at once, on the CPU.

The model is ``clocks``, ``regions`` and ``buffers``, which import no torch. ``tracking`` holds a
process's one model, the other modules feed it, and ``findings`` raises what it finds.
"""
