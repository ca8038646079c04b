"""The stages before and after attention, for every card."""
