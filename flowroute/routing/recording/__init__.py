"""What routed modules did in a `with` block: `record`, `replay` and `update_routers`."""
