"""`torch.load` and `torch.save`, and the settings of torch that other paths depend on."""
