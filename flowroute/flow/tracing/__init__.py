"""From a model's `forward` to a flow, with `torch.fx`."""
