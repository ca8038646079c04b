"""What every operation shares: device facts, the choice of back end, and the launcher."""
