"""From a model's `forward` to a flow: a copy runs on an example, and its calls are recorded."""
