"""The picture of a run: a Chrome trace of its ranks, streams, collectives, memory and faults.

Each process appends ``records`` to a log of its own, in a folder that the front end names. When the
run is over, ``chrome`` makes one file of them. Nothing here imports torch.
"""
