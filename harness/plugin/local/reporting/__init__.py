"""What the plugin adds to a run's output: its hardware, replay commands and traces."""
