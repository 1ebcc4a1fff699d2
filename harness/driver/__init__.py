"""The driver's machinery under ``harness.spawn``. It knows nothing of pytest or Hypothesis."""
