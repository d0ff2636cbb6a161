"""Which rank slows the job down."""
