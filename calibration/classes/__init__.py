"""Learning defect classes, and pretraining the network that describes defects."""
