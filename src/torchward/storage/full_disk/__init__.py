"""What a save does when its disk is full: spill to another, make room, write a rescue copy, or wait."""
