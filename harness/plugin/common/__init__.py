"""What the plugin's two halves, in the pytest process and in a rank, both use."""
