"""The PyTorch side: datasets, loaders and finding the rank. Nothing else imports torch."""
