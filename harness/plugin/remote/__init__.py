"""The plugin's code that runs inside a rank. There is no pytest session here, only stand-ins."""
