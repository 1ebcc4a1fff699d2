"""Every use of torch's private APIs outside the simulator. tests/compat fails when one moves."""
