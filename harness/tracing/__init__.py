"""The picture of a run: a Chrome trace of its ranks, streams, collectives, memory and faults.

Each process appends ``records`` to a log of its own, in a folder that the front end names.
``chrome`` makes one file of them, during the run or after it. Nothing here imports torch.
"""
