"""Search strategies, the budget, and records that survive any interruption."""
