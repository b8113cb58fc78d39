"""A job's state: values, random number generators and data loaders."""
