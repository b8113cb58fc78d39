"""The Lightning plugin and the IPython extension."""
