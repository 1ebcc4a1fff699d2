"""Recording every collective, and explaining mismatches, deadlocks and wrong results.

``in_rank`` and ``in_driver`` never import each other. The modules beside them serve both.
"""
