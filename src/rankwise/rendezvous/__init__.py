"""Where we meet: the address, the store, the roll call, the network interface and the device."""
