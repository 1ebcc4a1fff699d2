"""The plugin's code that runs in the pytest process."""
