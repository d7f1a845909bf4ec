"""From a request on the wire to a step on the device, and back."""
