"""Tables and pictures of a flow."""
