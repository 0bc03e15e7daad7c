"""Every port's shape, from a pass over fake tensors."""
