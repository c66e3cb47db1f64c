"""The PyTorch side: datasets, loaders, the position in an epoch, and finding the rank. Nothing else imports torch."""
