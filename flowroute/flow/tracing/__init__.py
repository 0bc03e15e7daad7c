"""From a model's `forward` to a flow: it runs on proxies, in a copy of the module tree."""
