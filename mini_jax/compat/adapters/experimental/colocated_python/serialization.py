"""For orbax, which imports it."""

DeviceList = tuple
