"""One run over several machines, under torchrun. The first drives, and the others host ranks.

``meeting`` brings them together, ``channel`` authenticates their connections, ``node`` is the
driver's view of another machine, and ``agent`` is what runs there.
"""
