"""`torch.compile(model, backend="tmajit")`: our products, convolutions and attention, and Inductor for the rest."""
