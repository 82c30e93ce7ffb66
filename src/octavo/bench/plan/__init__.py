"""`octavo plan`: what a model needs of a device, and how many replicas some traffic needs."""
