"""What we send: a value's structure, the header and its check, the transport, and gradients."""
