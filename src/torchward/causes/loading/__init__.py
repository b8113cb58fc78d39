"""Causes in data loading and its worker processes."""

from torchward.causes import Fix

WITHOUT_WORKERS = Fix("Load in the main process, where the real error shows.", "DataLoader(dataset, num_workers=0)")
