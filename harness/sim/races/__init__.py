"""Finding what a GPU could run in the wrong order. Every op still runs at once, on the CPU.

``checker`` watches the machine, and keeps each block's accesses in ``buffers``. ``findings`` raises
what it finds. The other modules show it what the host and its threads do.
"""
