"""Tables and pictures of a flow, and the figures of a training log."""
