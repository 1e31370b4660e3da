"""The tensor operations of a step, for each kind of device."""
