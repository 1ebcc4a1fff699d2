"""The half that runs in the harness-sim process: it runs the command and watches its jobs."""
